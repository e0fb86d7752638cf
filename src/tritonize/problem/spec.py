"""Where a problem or a candidate comes from. These travel to workers, and need no torch."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tritonize.errors import InputError
from tritonize.problem.grammar import parse_input

AUTOCAST_DTYPES = ("bfloat16", "float16")
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16"}


def autocast_name(dtype: object) -> str | None:
    """As `Settings` takes it, from a torch dtype or any of its names."""
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name) if dtype else None


@dataclass(frozen=True)
class Settings:
    """The modes that belong to a problem, and mean the same in every command."""

    tf32: bool = False
    autocast: str | None = None
    """A torch dtype's name: "bfloat16" or "float16"."""
    eval: bool = False
    backward: bool = False
    """A call is the forward pass and then the backward one: see `gradients.py`."""

    def __post_init__(self) -> None:
        if self.autocast not in (None, *AUTOCAST_DTYPES):
            raise InputError(f"Autocast takes bfloat16 or float16, not {self.autocast!r}.")

    def __repr__(self) -> str:
        """The keys of a suite's stored results hold this text, so `backward` shows only if set."""
        stated = f"tf32={self.tf32!r}, autocast={self.autocast!r}, eval={self.eval!r}"
        return f"Settings({stated}{', backward=True' * self.backward})"


@dataclass(frozen=True)
class Carried:
    """The text from the user's code that a generated file needs in order to stand alone."""

    imports: list[str]
    """The import statements that the rest uses. One from `__future__` comes first."""
    model: str
    """The reference class and the definitions that it needs. It goes before `inputs`."""
    inputs: str
    """`get_inputs`, `get_init_inputs` and `make_inputs`, with the definitions that they need."""
    names: set[str]
    """Every top-level name that the three define."""
    base: str
    """The class that `ModelNew` derives from; empty for a function."""


@dataclass(frozen=True, eq=False)
class Live:
    """A callable and its example inputs, taken from a running program."""

    target: Any
    inputs: tuple[Any, ...]
    carried: Carried
    """Made where the callable was defined, since only there are all its globals known."""


@dataclass(frozen=True)
class ProblemSpec:
    """A reference in a file (`path`, perhaps `name`), or a live callable with its inputs."""

    path: Path | None = None
    name: str | None = None
    inputs: tuple[str, ...] = ()
    """The `--input` values, which replace `get_inputs()`."""
    live: bytes | Live | None = field(default=None, repr=False)
    """Pickled, unless the problem is to stay in this process."""
    settings: Settings = Settings()
    constants: tuple[tuple[str, int], ...] = ()
    """Other values for names that the file assigns at its top level."""

    @classmethod
    def parse(
        cls, ref: str | Path, inputs: Iterable[str] | None = (), settings: Settings | None = None
    ) -> Self:
        """Read `file.py[:name]` and the `--input` values, without running the file."""
        path, name = _locate(str(ref))
        texts = tuple(inputs or ())
        for text in texts:
            parse_input(text)
        return cls(path, name, texts, settings=settings or Settings())


@dataclass(frozen=True)
class CandidateSpec:
    """An implementation in a file."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str | Path) -> Self:
        """Read `file.py[:name]`, without running the file."""
        return cls(*_locate(str(text)))

    @property
    def label(self) -> str:
        return f"{self.path.stem}:{self.name}" if self.name else self.path.stem


def _locate(text: str) -> tuple[Path, str | None]:
    file, colon, name = text.rpartition(":")
    if not colon or os.path.exists(text) or not (name.isidentifier() or os.path.exists(file)):
        file, name = text, ""
    elif not name.isidentifier():
        raise InputError(f"{text}: write the name of a function or class after the colon.")
    path = Path(os.path.abspath(os.path.expanduser(file)))
    if os.path.isdir(path):
        raise InputError(f"{file or '.'} is a folder. Name a Python file, as file.py[:name].")
    if not os.path.exists(path):
        hint = f"Did you mean {file}.py?" if os.path.isfile(f"{path}.py") else "Check the path."
        raise InputError(f"{file}: no such file. {hint}")
    if path.suffix == ".ipynb":
        raise InputError(
            f"{file} is a notebook. Call tritonize.optimize(function, inputs) inside it, "
            "or save the code as a .py file."
        )
    return path, name or None
