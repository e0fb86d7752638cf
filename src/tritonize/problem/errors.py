"""Turn an exception from the user's code into one message with their file and line."""

import functools
import importlib.util
import os
import site
import sysconfig
import traceback
from pathlib import Path

from tritonize.errors import InputError

_LONGEST_CAUSE = 600


def user_error(error: BaseException, doing: str, advice: str) -> InputError:
    """`model.py:12: <doing> failed: <error>`, then the line itself, then the advice.

    `doing` is a phrase such as "running the reference".
    """
    if isinstance(error, InputError):
        return error
    if isinstance(error, SystemExit):
        cause = f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    else:
        text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
        if len(text) > _LONGEST_CAUSE:
            text = text[:_LONGEST_CAUSE] + "..."
        cause = f"{type(error).__name__}: {text}".removesuffix(": ")
    if place := user_line(error):
        file, number, line = place
        lines = [f"{shown(file)}:{number}: {doing} failed: {cause}", line and f"    {line}"]
    else:
        lines = [f"{doing} failed: {cause}"]
    return InputError("\n".join(filter(None, [*lines, advice])))


def user_line(error: BaseException) -> tuple[str, int, str] | None:
    """The file, number and text of the innermost line of user code that `error` passed."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return error.filename, error.lineno, (error.text or "").strip()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.lineno and is_user_file(frame.filename):
            return frame.filename, frame.lineno, frame.line or ""
    return None


def is_user_file(file: str) -> bool:
    """False for the standard library, installed packages and tritonize itself."""
    return not file.startswith(_library_prefixes())


def shown(path: str | Path) -> str:
    """The path as a message gives it: relative where it lies under the current folder."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@functools.cache
def _library_prefixes() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    for package in ("tritonize", "torch", "triton"):
        if spec := importlib.util.find_spec(package):
            folders += spec.submodule_search_locations or []
    return ("<frozen ", "<eval_with_key>", *(folder + os.sep for folder in folders))
