"""Write a page, a table or a chart: whole or not at all, and never over results."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tritonize.errors import InputError
from tritonize.records.files import replace_file
from tritonize.records.store import RESULTS

_RECORDS = re.compile(rb'"schema"\s*:\s*\d')


def require_replaceable(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Raise InputError unless `path` can be written without the loss of an input or of results."""
    try:
        refusal = _refusal(path, inputs)
    except OSError as error:
        refusal = f"cannot be used: {error.strerror}"
    if refusal:
        raise InputError(f"{path} {refusal}. Name another file to write.")


def require_apart(output: Path | None, table: Path | None) -> None:
    if output and table and same_file(output, table):
        raise InputError(f"-o and --csv both name {output}. Give each a file of its own.")


def _refusal(path: Path, inputs: Sequence[Path]) -> str | None:
    target = Path(os.path.realpath(path))
    if any(same_file(path, other) for other in inputs):
        return "is an input of this command"
    if path.is_dir():
        return "is a folder"
    if not target.parent.is_dir():
        return "is in a folder that does not exist"
    if path.exists() and not path.is_file():
        return "is not a regular file"
    if not os.access(target.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return "is not writable"
    if target.name == RESULTS or (path.exists() and _holds_results(path)):
        return "is a results file"
    if path.exists() and target.suffix == ".py":
        return "is a Python file"
    return None


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(2**20).replace(b"\0", b"")  # UTF-16 then reads as ASCII
    return head.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1] == b"{" and bool(_RECORDS.search(head))


def same_file(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)


def save(path: Path, text: str) -> None:
    require_replaceable(path)
    replace_file(path, text.encode(errors="replace"))
