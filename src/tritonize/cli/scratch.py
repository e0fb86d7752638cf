"""Find a disk's fault. In a compiler it would pass for a fault of the kernel."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tritonize.errors import InputError, TritonizeError

_TRIAL_BYTES = 1 << 20
"""About what Triton stores for a few kernels."""
_relied_on: dict[Path, str] = {}
"""The folders that this command's work writes to, each with the variable that moves it."""


def require_room() -> None:
    """Raise InputError without a temporary folder. Triton's cache moves there if it must."""
    advice = "Free some space, or set TMPDIR to another folder."
    try:
        temporary = Path(tempfile.gettempdir())
    except OSError:
        raise InputError(f"No temporary folder can be written. {advice}") from None
    if obstacle := _obstacle(temporary):
        raise InputError(f"{temporary} cannot be written: {obstacle}. {advice}")
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    if obstacle := _obstacle(cache):
        os.environ["TRITON_CACHE_DIR"] = passing = tempfile.mkdtemp(prefix="tritonize-")
        atexit.register(shutil.rmtree, passing, ignore_errors=True)
        print(
            f"Warning: Triton's cache {cache} cannot be written: {obstacle}. "
            "Set TRITON_CACHE_DIR to keep compiled kernels between runs.",
            file=sys.stderr,
        )
    else:
        _relied_on[cache] = "TRITON_CACHE_DIR"
    _relied_on[temporary] = "TMPDIR"


@contextlib.contextmanager
def blaming_a_full_disk() -> Iterator[None]:
    """The answer "no" becomes InputError if a folder that had room before the work has none."""
    _relied_on.clear()
    try:
        yield
    except (SystemExit, TritonizeError) as end:
        is_no = end.code == 1 if isinstance(end, SystemExit) else not isinstance(end, InputError)
        for folder, variable in _relied_on.items() if is_no else ():
            if obstacle := _obstacle(folder):
                cause = f"{end}\n" * isinstance(end, TritonizeError)
                raise InputError(
                    f"{cause}{folder} can no longer be written: {obstacle}. That may be the cause. "
                    f"Free some space, or set {variable} to another folder, and run this again."
                ) from None
        raise


def _obstacle(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TRIAL_BYTES))
    except OSError as error:
        return error.strerror or str(error)
    return None
