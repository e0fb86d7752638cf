"""Read a user's Python file, whatever its encoding. Nothing here imports torch."""

import codecs
import importlib.util
import io
from pathlib import Path

from tritonize.errors import InputError
from tritonize.problem.errors import shown


def read_source(path: Path) -> str:
    """The file's text, with plain newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{shown(path)}: {error.strerror}. Check the path.") from None
    try:
        # Python reads all else itself. UTF-16 is what `>` writes in Windows PowerShell.
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = io.TextIOWrapper(io.BytesIO(data), "utf-16").read()
        else:
            text = importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        where = shown(path)
        if isinstance(error, UnicodeDecodeError):
            where += ":" + str(error.object.count(b"\n", 0, error.start) + 1)
        raise InputError(f"{where}: cannot be decoded ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{shown(path)}: holds null bytes. Save it as Python source in UTF-8.")
    return text
