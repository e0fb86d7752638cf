"""The file in which `tune ops` keeps its configurations, and from which `ops` reads them.

It is plain JSON, read without pydantic, since it is read inside the user's model.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonize.cache import cache_folder

FORMAT = 1
Key = tuple[str, str, tuple[int, ...]]
"""A kernel, a GPU, and the head size with the bytes of an element: as in `TUNED`."""

_FIELDS = {"kernel": str, "gpu": str, "head_size": int, "itemsize": int, "config": dict}
_TILES = tuple(2**power for power in range(4, 10))
_SETTINGS = {
    "ROWS": _TILES,
    "KEYS": _TILES,
    "num_warps": (1, 2, 4, 8, 16, 32),
    "num_stages": range(1, 17),
}


class DamagedTableError(Exception):
    pass


class NewerTableError(Exception):
    pass


def table_path() -> Path:
    return cache_folder("ops") / "tuned.json"


@dataclass
class OpsTable:
    """As one release of Triton sees it, since what fits under one need not under the next."""

    triton: str
    document: dict[str, Any]

    def entries(self) -> dict[Key, dict[str, int]]:
        return {key: dict(entry["config"]) for key, entry in self._serving().items()}

    def enter(self, key: Key, config: dict[str, int]) -> None:
        """Other entries, and fields that were added by hand, stay."""
        kernel, gpu, (head_size, itemsize) = key
        if entry := self._serving().get(key):
            entry["config"] = config
            return
        names = {"kernel": kernel, "gpu": gpu, "triton": self.triton}
        sizes = {"head_size": head_size, "itemsize": itemsize}
        self.document["entries"].append({**names, **sizes, "config": config})

    def encoded(self) -> bytes:
        return f"{json.dumps(self.document, indent=2)}\n".encode()

    def _serving(self) -> dict[Key, dict[str, Any]]:
        return {
            (entry["kernel"], entry["gpu"], (entry["head_size"], entry["itemsize"])): entry
            for entry in self.document["entries"]
            if entry.get("triton", self.triton) == self.triton
        }


def empty_table(triton_version: str) -> OpsTable:
    return OpsTable(".".join(triton_version.split(".")[:2]), {"format": FORMAT, "entries": []})


def read_table(path: Path, triton_version: str) -> OpsTable:
    """A missing file is an empty table. An unreadable one raises OSError."""
    table = empty_table(triton_version)
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return table
    except (ValueError, RecursionError) as error:
        raise DamagedTableError(f"{path} is not JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise NewerTableError(
            f"{path} has format {version}, from a newer tritonize; this one reads format {FORMAT}"
        )
    if version != FORMAT or not isinstance(document.get("entries"), list):
        raise DamagedTableError(f'{path} lacks "format": {FORMAT}, or the list "entries"')
    for number, entry in enumerate(document["entries"], 1):
        if fault := _fault(entry):
            raise DamagedTableError(f"entry {number} of {path} {fault}")
    table.document = document
    return table


def _fault(entry: Any) -> str | None:
    for name, kind in _FIELDS.items():
        if not isinstance(entry, dict) or type(entry.get(name)) is not kind:
            return f'needs "{name}", of type {kind.__name__}'
    for name, value in entry["config"].items():
        if type(value) is not int or value not in _SETTINGS.get(name, ()):
            return f"cannot set {name} to {value!r}"
    return None
