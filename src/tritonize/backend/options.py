"""What `mode=` and `options=` of `torch.compile` may say."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonize.errors import InputError

_MODES = {None: False, "default": False, "max-autotune": True, "max-autotune-no-cudagraphs": True}
_OPTIONS: dict[str, tuple[Any, str]] = {
    "tune": (bool, "True or False"),
    "check": (bool, "True or False"),
    "output_dir": (str | os.PathLike | None, "a folder"),
    "recompile_limit": (int, "a whole number, 0 or more"),
}


@dataclass(frozen=True)
class Options:
    tune: bool = False
    check: bool = False
    output_dir: Path | None = None
    recompile_limit: int = 8


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode not in _MODES:
        raise InputError(f'tritonize has no mode {mode!r}. It takes "default" and "max-autotune".')
    given: dict[str, Any] = {"tune": _MODES[mode], **(options or {})}
    for name, value in given.items():
        if name not in _OPTIONS:
            raise InputError(f"tritonize has no option {name!r}. It takes {', '.join(_OPTIONS)}.")
        kind, wanted = _OPTIONS[name]
        if not isinstance(value, kind) or (kind is int and value < 0):
            raise InputError(f"The option {name!r} takes {wanted}, not {value!r}.")
    if given.get("output_dir") is not None:
        folder = given["output_dir"] = Path(given["output_dir"]).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"The output_dir {folder} cannot be made: {error.strerror}.") from None
    return Options(**given)
