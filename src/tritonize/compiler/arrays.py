"""Tensors as functions from an index to an expression, and the reader that inlines them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    cast,
    conjuncts,
    const,
    every,
    load,
    working,
)
from tritonize.graph.nodes import Origin
from tritonize.graph.sizes import Size, axes_in

Index = tuple[Size, ...]


class UnsupportedError(Exception):
    """These arguments have no lowering, so the op stays a PyTorch call."""


@dataclass(eq=False)
class Array:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    body: "Callable[[Reader, Index], Expr] | None"
    """None for a tensor that exists only in memory: an input, or what PyTorch returned."""
    order: tuple[int, ...] | None = None
    name: str | None = None
    origin: Origin | None = None
    is_view: bool = False


@dataclass
class Label:
    name: str | None = None
    origin: Origin | None = None


@dataclass
class Reader:
    """`read(array, index)` is an element: loaded if the array is in memory, else computed."""

    buffers: Mapping[Array, Buffer]
    labels: dict[Expr, Label] = field(default_factory=dict)
    reads: dict[Array, dict[tuple[Index, tuple[Expr, ...]], Expr]] = field(default_factory=dict)
    """Each array that was read, after those that it reads."""
    _conditions: tuple[Expr, ...] = ()

    def __call__(self, array: Array, index: Iterable[Size], when: Expr = TRUE) -> Expr:
        """Where `when` is false the index may be out of bounds, and the value means nothing."""
        if when is FALSE:
            return const(0, working(array.dtype))
        index = tuple(
            sympy.S.Zero if size == 1 else sympy.sympify(place)
            for place, size in zip(index, array.shape, strict=True)
        )
        axes = frozenset().union(*map(axes_in, index))
        outer = self._conditions
        conditions = dict.fromkeys([*outer, *conjuncts(when)])
        self._conditions = tuple(c for c in conditions if c.axes & axes or not c.axes)
        key = index, self._conditions
        try:
            if key not in self.reads.get(array, ()):
                value = self.compute(array, index) if array not in self.buffers else None
                value = value or self._load(array, index)
                self.reads.setdefault(array, {})[key] = value
        finally:
            self._conditions = outer
        return self.reads[array][key]

    def compute(self, array: Array, index: Index) -> Expr:
        assert array.body is not None
        value = cast(array.body(self, index), working(array.dtype))
        label = self.labels.setdefault(value, Label(origin=array.origin))
        # A view renames what was only loaded, and leaves the name of what was computed.
        if array.name and (not label.name or (array.is_view and not label.origin)):
            label.name = array.name
        return value

    def _load(self, array: Array, index: Index) -> Expr:
        buffer = self.buffers[array]
        value = cast(load(buffer, index, every(self._conditions)), working(array.dtype))
        self.labels.setdefault(value, Label())
        return value

    def broadcast(self, array: Array, index: Index, when: Expr = TRUE) -> Expr:
        """The element of `array` that broadcasting pairs with `index`."""
        return self(array, index[len(index) - len(array.shape) :], when)
