"""Replace a file of the user's, whole or not at all."""

import os
import secrets
from pathlib import Path

from tritonize.errors import InputError, TritonizeError


def replace_file(path: Path, data: bytes, expected: bytes | None = None) -> None:
    """Readers see the old file or the new one, never a part. The old must be as `expected`."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".tritonize-{secrets.token_hex(4)}.tmp")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        if expected is not None and target.read_bytes() != expected:
            raise TritonizeError(f"{path} changed as it was being written. Run the command again.")
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{path} could not be written: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)
