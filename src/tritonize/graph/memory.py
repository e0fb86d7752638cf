"""Turn views and in-place updates into values that never change.

Each tensor of the reference is a Slot: a Root, which stands for its storage, and the views that
lead from there to it. A write gives the root a new value, which every view of it then reads.
"""

from dataclasses import dataclass, field

from tritonize.graph.copies import Conditions
from tritonize.graph.nodes import Node, Origin, Value, View
from tritonize.graph.refusals import UnsupportedWriteError
from tritonize.graph.views import shape_after


@dataclass(eq=False)
class Fork:
    """A `reshape` or `contiguous`, whose result is a view or a copy as the strides allow.

    That matters only if one side is written and the other is then read.
    """

    conditions: Conditions
    """Under which the same layout still gets the same of the two."""
    result_written: bool = False
    source_written: bool = False


@dataclass(eq=False)
class Root:
    value: Value
    tracked: bool
    """Whether autograd would connect it to the inputs."""
    initial: Value | None = None
    """Set for an input."""
    writes: list[tuple[tuple[View, ...], Value]] = field(default_factory=list)
    write_is_tracked: bool = False
    copy_of: "Slot | None" = None
    """The tensor that `contiguous()` would have returned in its place, given other strides."""
    frozen_by: str | None = None
    """What it is, if a write to it could not be followed."""
    forks: list[Fork] = field(default_factory=list)
    """One list for all the roots that other strides could have made one."""

    def require_writable(self) -> None:
        if self.frozen_by:
            raise UnsupportedWriteError(f"writes to {self.frozen_by}")


@dataclass(frozen=True)
class Slot:
    root: Root
    views: tuple[View, ...] = ()
    forks: tuple[Fork, ...] = ()
    """Those that it is a result of."""

    def viewed(self, view: View | None, may_copy: Conditions | None = None) -> "Slot":
        forks = (Fork(may_copy),) if may_copy else ()
        self.root.forks += forks
        return Slot(self.root, (*self.views, view) if view else self.views, self.forks + forks)

    @property
    def tracked(self) -> bool:
        return self.root.tracked and View("detach", ()) not in self.views


class Memory:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.depends_on_strides = False
        self.forks_that_matter: dict[Fork, None] = {}
        self.viewed: dict[tuple[Value, View], Value] = {}

    def read(self, slot: Slot) -> Value:
        return self._chain(slot)[-1]

    def use(self, slot: Slot) -> Value:
        """Read a value on which the result depends."""
        for fork in slot.root.forks:
            if fork.source_written if fork in slot.forks else fork.result_written:
                self.depends_on_strides = True
                self.forks_that_matter[fork] = None
        return self.read(slot)

    def write(self, slot: Slot, value: Value, tracked: bool) -> None:
        root = slot.root
        for fork in root.forks:
            fork.result_written |= fork in slot.forks
            fork.source_written |= fork not in slot.forks
        chain = self._chain(slot)
        root.writes.append((slot.views, value))
        tracked &= View("detach", ()) not in slot.views
        root.write_is_tracked |= tracked
        root.tracked |= tracked
        for base, view in reversed(list(zip(chain, slot.views, strict=False))):
            whole = self._put_back(base, view, value)
            self.viewed[whole, view] = value
            value = whole
        root.value = value

    def _chain(self, slot: Slot) -> list[Value]:
        chain = [slot.root.value]
        for view in slot.views:
            if (chain[-1], view) not in self.viewed:
                self.viewed[chain[-1], view] = self._view(chain[-1], view)
            chain.append(self.viewed[chain[-1], view])
        return chain

    def _view(self, base: Value, view: View, origin: Origin | None = None) -> Value:
        if view.kind in ("contiguous", "detach"):
            return base
        shape = shape_after(view, base.shape)
        order = tuple(range(len(shape)))
        if view.kind == "permute":
            order = tuple(view.args[0].index(dim) for dim in base.order)
        elif view.kind in ("slice", "view"):
            order = base.order
        dtype = view.args[0] if view.kind == "view" else base.dtype
        result = Value(shape, dtype, order, origin=origin)
        self.nodes.append(Node("view", {"self": base, "view": view}, [result]))
        return result

    def _put_back(self, base: Value, view: View, part: Value) -> Value:
        """`base`, with `part` in the place that `view` selects."""
        if view.kind == "unfold" or (view.kind == "expand" and view.args[0] != base.shape):
            raise UnsupportedWriteError("writes to an expanded or unfolded tensor")
        if view.kind == "permute":
            inverse = tuple(view.args[0].index(dim) for dim in range(len(base.shape)))
            result = self._view(part, View("permute", (inverse,)), part.origin)
        elif view.kind == "view":
            result = self._view(part, View("view", (base.dtype,)), part.origin)
        elif view.kind in ("slice", "select", "diagonal"):
            result = Value(base.shape, base.dtype, base.order, base.name, part.origin)
            self.nodes.append(Node("update", {"self": base, "view": view, "part": part}, [result]))
        else:
            result = self._view(part, View("reshape", (base.shape,)), part.origin)
        result.order = base.order
        return result
