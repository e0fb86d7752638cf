"""A profile's text, however it was saved."""

import codecs
import gzip

import pytest

from tritonize.doctor.readers import opening
from tritonize.doctor.readers.opening import Opened
from tritonize.errors import InputError

TEXT = "größe;µs\n1;2\n"
SAVED = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
}


@pytest.fixture
def opened(tmp_path):
    def of(data, *more):
        (tmp_path / "profile").write_bytes(data)
        return Opened(tmp_path / "profile", *more)

    return of


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", SAVED)
def test_it_reads_like_a_clean_file(opened, form, pack):
    file = opened(pack(SAVED[form]))
    assert file.text == file.head_text == TEXT


def test_cut_or_damaged_gzip_is_refused(opened):
    packed = gzip.compress(TEXT.encode() * 100)
    for data in (packed[:2], packed[:20], packed[:-3], packed[:-8] + bytes(8)):
        with pytest.raises(InputError, match="profile: the gzip data is cut short or damaged"):
            _ = opened(data).text


def test_a_bomb_is_refused_early(opened):
    shares = []
    bomb = opened(gzip.compress(bytes(1 << 20)) * 4096, lambda step, share: shares.append(share))
    with pytest.raises(InputError, match="unpacks to over 200 times"), bomb.binary() as file:
        while file.read(1 << 20):
            pass
    assert 0 < max(shares) < 0.05


def test_text_has_a_limit(opened, monkeypatch):
    monkeypatch.setattr(opening, "MAX_TEXT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="holds over 1 MiB"):
        _ = opened(gzip.compress(bytes(2 << 20))).text
