import os
from pathlib import Path

import pytest
from compiling_programs import compiled, imported, tensor

from tritonize.errors import InputError
from tritonize.records.optimization import TunedKernel
from tritonize.records.stamp import checksum
from tritonize.search.writing import with_table, write

BODY = "x = 1\n\n"
OURS = f"{BODY}# Written by tritonize 0.1.0, format 1, checksum {checksum(BODY)}\n"


@pytest.mark.parametrize("text", [OURS, OURS.replace("\n", "\r\n"), "\ufeff" + OURS, OURS.strip()])
def test_our_own_output_is_replaced_however_it_was_saved(tmp_path, text):
    path = tmp_path / "out.py"
    path.write_bytes(text.encode())
    write(path, "new")
    assert path.read_text() == "new"


@pytest.mark.parametrize(
    "data, why",
    [
        (OURS.replace("x = 1", "x = 2").encode(), "was edited"),
        (OURS.encode() + b"more = 3\n", "was edited"),
        (b"mine = 1\n", "was not written by"),
        (b"\xff\x00\xfe", "was not written by"),
        (b"", "was not written by"),
    ],
)
def test_other_files_need_force(tmp_path, data, why):
    path = tmp_path / "out.py"
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"{why}.*--force"):
        write(path, "new")
    assert path.read_bytes() == data
    write(path, "new", force=True)
    assert path.read_text() == "new"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.py"
    path.write_text(OURS)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write(path, "new")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"out.py": OURS}


def test_a_link_and_the_mode_survive(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.write_text(OURS)
    real.chmod(0o750)
    link.symlink_to(real)
    write(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o750,
    )
    with pytest.raises(InputError, match="not a regular file"):
        write(Path(os.devnull), "new", force=True)


def test_the_table_is_written_into_the_file():
    generated = compiled(lambda x: x + 1, tensor(4))
    entry = TunedKernel(
        kernel="function_kernel",
        gpu='It\'s a "GPU"',
        size_class=(4, False),
        config={"BLOCK": 64, "num_warps": 2},
        tried=2,
        device_us=1,
        default_us=2,
    )
    table = imported(with_table(generated, [entry])).TUNED
    assert table == {(entry.kernel, entry.gpu, (4, False)): entry.config}
