"""A plan: the kernels and PyTorch calls that compute a graph, in order."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tritonize.compiler.arrays import Array, Index, Label
from tritonize.compiler.expr import TRUE, Buffer, Expr, rewrite, walk
from tritonize.compiler.library import FUNCTIONS
from tritonize.compiler.library.pairs import ALIASES
from tritonize.compiler.lower import op_name
from tritonize.graph.nodes import Graph, Node, Origin, Value, View, leaves
from tritonize.graph.sizes import Axis, Size, axes_in, product


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Index
    value: Expr
    origin: Origin | None

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*map(axes_in, self.index))


def uncast(value: Expr) -> Expr:
    while value.op == "cast":
        value = value.args[0]
    return value


@dataclass(frozen=True, eq=False)
class Tiling:
    """How a product's result is dealt out. One factor varies along `rows`, the other `cols`."""

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    cols: tuple[Axis, ...]
    depth: Size
    """The terms in each sum."""
    vector: int = 1
    """A packed factor's rows are multiples of this long."""
    phases: tuple[Axis, ...] = ()
    """As `batch`, but their results interleave in memory."""
    scalars: Mapping[Axis, Size] = field(default_factory=dict)
    """What follows from the phase, each with a name of its own."""
    bounds: Expr = TRUE
    """Which rows of a phase lie within the result."""
    is_convolution: bool = False
    reduces: str | None = None
    """After the product: "whole rows", or a tile's part along its "rows" or its "cols"."""
    part: int = 0
    """The length of such a part."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.batch + self.phases + self.rows + self.cols


@dataclass(frozen=True, eq=False)
class Kernel:
    """Each point of the `outer` axes is a row. Every reduction runs over all the `inner` axes.

    A kernel with scans has one inner axis, along which they all run the same way.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    labels: dict[Expr, Label]
    split: Axis | None = None
    """Set if several programs share each row. Each stores its part at this index."""
    combines: bool = False
    """Whether it combines such parts, of which there are a few thousand at most."""
    tiling: Tiling | None = None
    """Set for a product. It has no `inner` axes, and reduces only as the tiling says."""
    shares: Axis | None = None
    """Set if each program takes many rows, and stores its sums down the columns at this index."""

    @property
    def column_sums(self) -> list[Store]:
        """Those stores. Unlike any other reduction, theirs run over the `outer` axes."""
        return [store for store in self.stores if self.shares in store.axes]

    @property
    def rows(self) -> Size:
        return product(axis.size for axis in self.outer)

    @property
    def cols(self) -> Size:
        return product(axis.size for axis in self.inner)

    @functools.cached_property
    def _exprs(self) -> list[Expr]:
        return list(walk(store.value for store in self.stores))

    def find(self, op: str) -> list[Expr]:
        return [expr for expr in self._exprs if expr.op == op]

    def owners(self, exprs: Iterable[Expr], but: Array) -> list[Array]:
        """The arrays to store, so that the kernel loads `exprs` and does not compute them."""
        owners = (self.labels[expr].owner for expr in exprs)
        return [owner for owner in owners if owner and owner is not but]

    def accesses(self) -> list[tuple[Buffer, Index]]:
        """The loads, then the stores."""
        stored = [(store.buffer, store.index) for store in self.stores]
        return [load.detail for load in self.find("load")] + stored

    def reads(self) -> set[Buffer]:
        return {load.detail[0] for load in self.find("load")}

    def writes(self) -> set[Buffer]:
        return {store.buffer for store in self.stores}

    def rewritten(
        self,
        axes: Mapping[Axis, Size],
        replaced: Mapping[Expr, Expr] | None = None,
        over: Callable[[tuple[Axis, ...]], tuple[Axis, ...]] = lambda axes: axes,
        **changes: Any,
    ) -> Self:
        new = rewrite([store.value for store in self.stores], axes, replaced, over)
        stores = tuple(
            Store(s.buffer, tuple(i.xreplace(axes) for i in s.index), new[s.value], s.origin)
            for s in self.stores
        )
        labels: dict[Expr, Label] = {}
        for old, label in self.labels.items():
            known = labels.setdefault(new.get(old, old), dataclasses.replace(label))
            known.name = known.name or label.name
        return dataclasses.replace(self, stores=stores, labels=labels, **changes)


@dataclass(frozen=True)
class Ref:
    """A buffer, seen through views that PyTorch makes."""

    buffer: Buffer
    views: tuple[View, ...] = ()


@dataclass(frozen=True, eq=False)
class TorchCall:
    """An op that is left to PyTorch. Its arguments hold Refs in place of tensors."""

    node: Node
    args: dict[str, Any]
    results: list[Any]

    def reads(self) -> set[Buffer]:
        return {item.buffer for item in leaves(self.args) if isinstance(item, Ref)}

    def writes(self) -> set[Buffer]:
        return {item for item in self.results if isinstance(item, Buffer)}

    def symbols(self) -> set[Size]:
        """Those in the results' shapes, or that are themselves a result."""
        sizes = [getattr(item, "shape", [item]) for item in self.results if item is not None]
        return {symbol for size in leaves(sizes) for symbol in size.free_symbols}


class LibraryCall(TorchCall):
    """A call of the kernel library, or a view that takes complex tensors to it and back."""


Step = Kernel | TorchCall


@dataclass(eq=False)
class Plan:
    graph: Graph
    inputs: dict[Value, Buffer]
    routes: Mapping[Node, Any] = field(default_factory=dict)
    """How each matmul and convolution is computed."""
    steps: list[Step] = field(default_factory=list)
    outputs: dict[Value, Ref] = field(default_factory=dict)
    items: dict[Size, Ref] = field(default_factory=dict)
    """The tensors whose value is returned as a Python number, by that number's symbol."""
    updates: dict[Buffer, Ref] = field(default_factory=dict)
    """The new contents of inputs, and where they belong."""
    in_place: set[Buffer] = field(default_factory=set)
    """The updates that kernels write straight to the input. The others are copied at the end."""
    seeds: Buffer | None = None
    """One seed for each random op, drawn from PyTorch's generator."""

    def results(self) -> set[Buffer]:
        return {ref.buffer for ref in [*self.outputs.values(), *self.items.values()]} | {
            *self.updates
        }

    def kernels(self) -> Iterator[Kernel]:
        return (step for step in self.steps if isinstance(step, Kernel))

    def library_calls(self) -> list[LibraryCall]:
        return [s for s in self.steps if isinstance(s, LibraryCall) and s.node.name in FUNCTIONS]

    @property
    def tf32(self) -> list[str]:
        """Those of "matmul" and "conv" that a kernel rounds to TF32."""
        rounding = (k for k in self.kernels() if any(x.detail[0] == "tf32" for x in k.find("dot")))
        return sorted(
            {"conv" if k.tiling and k.tiling.is_convolution else "matmul" for k in rounding}
        )

    @property
    def library_functions(self) -> list[str]:
        return list(dict.fromkeys(call.node.name for call in self.library_calls()))

    def only_views(self, node: Node) -> bool:
        return node.name == "view" or (node.name in ALIASES and bool(self.library_calls()))

    @property
    def torch_ops(self) -> list[str]:
        calls = [step.node for step in self.steps if type(step) is TorchCall]
        names = [op_name(node) for node in calls if not self.only_views(node)]
        return list(dict.fromkeys(name if "::" in name else f"aten::{name}" for name in names))
