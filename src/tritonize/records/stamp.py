"""The last line of a generated file, which tells whether it was edited since."""

import hashlib
import re
from pathlib import Path
from typing import Literal

from tritonize.version import __version__

_OPENING = "# Written by tritonize"
_ADOPTED = ", adopted"
_STAMPED = re.compile(rf"(.*\n){_OPENING} \S+, format 1, checksum (\w+)({_ADOPTED})?\n*", re.DOTALL)


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stamped(text: str, adopted: bool = False) -> str:
    """The code of an `adopted` file is a model's or a user's: it has no domain and no table."""
    last = f"{_OPENING} {__version__}, format 1, checksum {checksum(text)}{_ADOPTED * adopted}"
    return f"{text}{last}\n"


def unstamped(text: str) -> str:
    return re.sub(rf"(?m)^{_OPENING} .*\n?", "", text)


def provenance(path: Path) -> Literal["ours", "adopted", "edited", "foreign"]:
    # Git and editors may change line endings and add a byte order mark, which is no edit.
    text = path.read_text("utf-8-sig", errors="replace")
    if is_unedited(text):
        return "adopted" if text.rstrip().endswith(_ADOPTED) else "ours"
    return "edited" if _OPENING in text else "foreign"


def is_unedited(text: str) -> bool:
    stamp = _stamp_of(text)
    return stamp is not None and stamp[2] == checksum(stamp[1])


def restamped(text: str) -> str:
    """The same text and line endings, with a checksum that holds."""
    stamp = _stamp_of(text)
    assert stamp is not None
    before, _, after = text.rpartition(stamp[2])
    return before + checksum(stamp[1]) + after


def _stamp_of(text: str) -> re.Match[str] | None:
    return _STAMPED.fullmatch(re.sub(r"\r\n?", "\n", text))
