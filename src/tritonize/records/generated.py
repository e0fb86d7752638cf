"""What a generator hands on."""

from dataclasses import dataclass
from typing import Literal

Generator = Literal["compiler", "library", "llm", "user"]

STRIDES_MATTER = "the reference depends on its strides"
"""The one reason that a generated file may give for refusing a layout."""


@dataclass(frozen=True)
class Generated:
    name: str
    """The function or class that the file offers."""
    source: str
    """The file, without its docstring."""
    domain: list[str]
    """What it takes, a sentence a line."""
    torch_ops: list[str]
    kernels: int
    runtime_names: dict[str, str]
    """The file's name for each definition of `runtime`, which differs if the user took ours."""
    generator: Generator = "compiler"
