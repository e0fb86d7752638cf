"""What capture produces."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from tritonize.graph.flops import fp32_precision
from tritonize.graph.names import Names
from tritonize.graph.sizes import Size, evaluate


@dataclass(frozen=True)
class Origin:
    """The statement of the user's code that ran an op. `order` counts statements as they ran."""

    order: int
    text: str


@dataclass(eq=False)
class Value:
    """A tensor that never changes."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """Its dimensions as PyTorch lays them out for the example, the outermost first."""
    name: str | None = None
    origin: Origin | None = None
    is_sparse: bool = False
    """Whether it is an input in CSR form."""


def tf32_allowed() -> frozenset[str]:
    """Those of "matmul" and "conv" that PyTorch's flags now let round to TF32 on a GPU."""
    return frozenset(kind for kind in ("matmul", "conv") if fp32_precision("cuda", kind) == "tf32")


@dataclass(eq=False)
class Node:
    """One op. Its arguments hold Values for tensors and SymPy expressions for symbolic numbers."""

    name: str
    """As in ATen, without the underscore of an in-place op: "add", "max.dim"."""
    args: dict[str, Any]
    results: list[Any]
    """Values, or for "item" one symbol. An op that writes to arguments gives their new values."""
    op: Any = None
    """The ATen overload; None for the views, scatters and constants that capture makes itself."""
    written: tuple[str, ...] = ()
    returns_sequence: bool = False
    detail: Any = None
    """For a convolution, its Sweeps. For a "retype", the op that it is a part of."""
    tf32: frozenset[str] = field(default_factory=tf32_allowed)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())


@dataclass(frozen=True)
class View:
    """One step from a tensor to a view of it.

    `slice(dim, start, length, step)`, `select(dim, index)`, `permute(dims)`, `reshape(shape)`,
    `expand(shape)`, `diagonal(offset, dim1, dim2, shape)`, `unfold(dim, size, step, shape)`,
    `view(dtype)`, or one that changes nothing: `contiguous(memory_format)`, `detach()`.
    """

    kind: str
    args: tuple[Any, ...]


@dataclass(eq=False)
class Input:
    """A tensor or a number that the generated function reads from its arguments or from `self`."""

    path: str
    """How to reach it: `x`, `pair[0]`, `self.norm.weight`."""
    name: str
    value: Any
    """A Value, or the number's symbol."""
    dense: bool = True
    """Whether the example has no gaps or repeats in memory."""
    repeats: "Input | None" = None
    """The earlier input that in the example is the very same tensor."""


@dataclass(eq=False)
class Output:
    """A tensor that is returned: `base`, seen through `views`."""

    base: Value
    views: tuple[View, ...] = ()
    differentiable: bool = True
    unless_contiguous: "Output | None" = None
    """A view of an input that the reference returns uncopied when it is contiguous."""


@dataclass(eq=False)
class Mutation:
    """Writing each value, in order, to the part of `target` that its views select."""

    target: Value
    parts: list[tuple[tuple[View, ...], Value]]
    differentiable: bool


@dataclass(frozen=True)
class Assumption:
    """Something that capture relied on, and that the generated function checks."""

    broken: str
    """Python source that is true when the assumption fails."""
    statement: str
    """What must hold, naming the argument."""
    found: tuple[str, ...] = ()
    """Source for what was passed instead. Without it, `broken` uses paths and is checked first."""
    condition: Size | None = field(default=None, compare=False)
    """What must hold, where it is about the symbols of sizes and scalars."""


@dataclass(eq=False)
class Backward:
    """The part of a graph that computes gradients."""

    start: int
    """The first of its nodes."""
    cotangents: dict[Value, Value]
    """For each result that has a gradient, that gradient. They are inputs of this part."""
    gradients: dict[Value, Output | None]
    """For each input that wants one. None where no result depends on it."""


@dataclass(eq=False)
class Graph:
    inputs: list[Input]
    nodes: list[Node]
    result: Any
    """Tuples, lists and dicts of Outputs, expressions and constants."""
    mutations: list[Mutation]
    assumptions: list[Assumption]
    sources: dict[Size, Size]
    """For each size symbol that is not a dimension of an input: how to compute it."""
    examples: dict[Size, Any]
    """The example's value of each symbol."""
    autocast: torch.dtype | None
    """The autocast type that was in force. The graph holds its casts."""
    declared: dict[Value, tuple[Size, ...]]
    """Each input tensor's own size symbols, before any were found to be equal."""
    unknown: set[Size]
    """The symbols that depend on the values in a tensor."""
    late: list[Size]
    """Conditions on those, which can be checked only once they are known."""
    names: Names
    """The identifiers in use."""
    phrased: Callable[[Size], Assumption]
    """The check for a condition on the inputs' own symbols."""
    backward: Backward | None = None
    assigned: tuple[str, ...] = ()
    """The module's attributes that get new tensors. These then follow the true one in `result`."""

    def assume(self, condition: Size) -> None:
        """Have the generated function check one more condition, which the example meets."""
        for symbol, source in reversed(self.sources.items()):
            condition = condition.xreplace({symbol: source})
        is_equation = isinstance(condition, sympy.Eq)
        turned = (
            sympy.Eq(condition.rhs, condition.lhs, evaluate=False) if is_equation else condition
        )
        if not any(self.phrased(x) in self.assumptions for x in (condition, turned)):
            self.assumptions.append(self.phrased(condition))

    def computed(self, wish: str, size: Size, **assumed: bool) -> Size:
        """A new symbol for a size that the host works out."""
        symbol = sympy.Symbol(self.names.fresh(wish), integer=True, nonnegative=True, **assumed)
        self.sources[symbol], self.examples[symbol] = size, self.example(size)
        return symbol

    def branched(self) -> "Graph":
        """A copy that a plan may add names, sizes and assumptions to."""
        own = {key: copy.copy(getattr(self, key)) for key in ("assumptions", "sources", "examples")}
        return replace(self, names=Names(self.names.taken), **own)

    def example(self, size: Size) -> Any:
        return evaluate(size, self.examples)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild nested tuples, lists and dicts with each leaf changed."""
    if isinstance(tree, dict):
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return change(tree)
    items = [map_leaves(item, change) for item in tree]
    if hasattr(tree, "_make"):
        return tree._make(items)
    return tuple(items) if isinstance(tree, torch.Size) else type(tree)(items)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree
