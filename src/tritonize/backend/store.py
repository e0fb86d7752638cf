"""Tuning on the disk: a small file for each entry, so that processes need no lock."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import triton

from tritonize.cache import cache_folder, write_whole
from tritonize.version import __version__


def read(key: tuple) -> Any:
    """None if there is no such entry, or a damaged one. The next tuning writes it again."""
    path = _path(key)
    try:
        entry = json.loads(path.read_bytes())
        return entry["value"] if entry["digest"] == _digest([path.name, entry["value"]]) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write(key: tuple, value: Any) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):  # This process has its tuning all the same.
        write_whole(path, json.dumps({"value": value, "digest": _digest([path.name, value])}))


def _path(key: tuple) -> Path:
    return cache_folder("tuning") / f"{_digest([__version__, triton.__version__, key])}.json"


def _digest(item: Any) -> str:
    return hashlib.sha256(json.dumps(item).encode()).hexdigest()[:32]
