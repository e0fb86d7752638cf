"""Where tritonize keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """The folder for one kind of entry. It may not exist yet, and may be impossible to make."""
    if chosen := os.environ.get("TRITONIZE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), name).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "tritonize", name).absolute()


def write_whole(path: Path, text: str) -> None:
    """Another process sees the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.part")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
