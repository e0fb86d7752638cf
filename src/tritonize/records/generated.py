"""What a generator hands on."""

from dataclasses import dataclass
from typing import Literal

from tritonize.records.roofline import Costs

Generator = Literal["compiler", "library", "llm", "user"]

STRIDES_MATTER = "the reference depends on its strides"
"""The one reason that a generated file may give for refusing a layout."""
DATA_DECIDES = "The sizes that depend on the data must obey"
"""The one for refusing values."""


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
    route: str = ""
    """How it computes matmuls and convolutions, as in "matmul in Triton". Empty if it has none."""


@dataclass(frozen=True)
class Brief:
    """A problem, as it is put to an author who cannot import it."""

    name: str
    """The function or class that the file must offer."""
    reference: str
    """Its source, with what it uses and nothing else. Empty if there is none to be had."""
    carried: str
    """The reference's class and the input functions, with what they use."""
    base: str
    """The reference's class; empty for a function."""
    live_module: bool
    """Whether `ModelNew` will get a module's attributes without its constructor being run."""
    inputs: list[str]
    """The arguments and a module's state, a line each."""
    modes: list[str]
    ops: dict[str, int]
    """The ATen ops of one call, with the elements that pass through each."""
    largest: int
    """The elements of the largest tensor that it reads or makes."""
    costs: Costs | None
    versions: dict[str, str]
    """Of "torch" and "triton"."""
    architecture: str | None
    """Of the GPU, if there is one."""
    backward: bool = False
    """Whether the file needs a backward pass. `ops` and `costs` then cover both passes."""
