"""Where tritonize keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """The folder for one kind of entry. It may not exist yet, and may be impossible to make."""
    if chosen := os.environ.get("TRITONIZE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), name).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "tritonize", name).absolute()
