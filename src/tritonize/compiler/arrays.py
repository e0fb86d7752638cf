"""Tensors as functions from an index to an expression, and the reader that inlines them."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    axes_of,
    cast,
    conjuncts,
    const,
    every,
    exactly,
    identity,
    load,
    lookups_in,
    position,
    rounded,
    scan,
    settled,
    walk,
    where,
    within,
    working,
)
from tritonize.graph.nodes import Origin
from tritonize.graph.sizes import Axis, Size, axes_in

Index = tuple[Size, ...]

_DEEPEST = 250
_ANY_AXIS = sympy.Symbol("axis", integer=True, nonnegative=True)


class UnsupportedError(Exception):
    """These arguments have no lowering, so the op stays a PyTorch call."""


class NotInlinedError(Exception):
    """These arrays have to be in memory before the kernel at hand can be built."""

    def __init__(self, arrays: "Iterable[Array]") -> None:
        self.arrays = list(dict.fromkeys(arrays))


@dataclass(eq=False)
class Array:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    body: "Callable[[Reader, Index], Expr] | None"
    """None for a tensor that exists only in memory: an input, a product, what PyTorch returned."""
    order: tuple[int, ...] | None = None
    name: str | None = None
    origin: Origin | None = None
    op: str = "temporary"
    """Names its buffer, if the user gave it no name."""
    is_rounded: bool = False
    """Whether a half type is rounded even where it is not stored."""
    is_exact: bool = False
    """Whether the division or the square root that it ends in is right to the last bit."""
    is_settled: bool = False
    """Whether a product is rounded before anything, such as its own maximum, is added to it."""
    roles: tuple[str, ...] = ()
    """A name for the index of each dimension, if the compiler laid them out."""
    purpose: str = ""
    """What it is, if the user's code has nothing like it."""

    @property
    def is_view(self) -> bool:
        return self.op == "view"


@dataclass
class Label:
    name: str | None = None
    origin: Origin | None = None
    owner: Array | None = None
    """The first array to have this expression as an element."""
    views: tuple[str, ...] = ()
    """The names of the views that have it too."""


@dataclass
class Reader:
    """`read(array, index)` is an element: loaded if the array is in memory, else computed."""

    buffers: Mapping[Array, Buffer]
    computed_before: Container[Array] = ()
    """The arrays that an earlier kernel has inlined."""
    labels: dict[Expr, Label] = field(default_factory=dict)
    reads: dict[Array, dict[tuple[Index, tuple[Expr, ...]], Expr]] = field(default_factory=dict)
    """Each array that was read, after those that it reads."""
    picks_freely: bool = False
    """Whether an element at a loaded index is always computed again, to spare storing them all."""
    _conditions: tuple[Expr, ...] = ()
    _depth: int = 0
    _places_differ: bool = False
    _computing: list[Array] = field(default_factory=list)

    def __call__(self, array: Array, index: Iterable[Size], when: Expr = TRUE) -> Expr:
        """Where `when` is false the index may be out of bounds, and the value means nothing."""
        if when is FALSE:
            return const(0, working(array.dtype))
        index = tuple(
            sympy.S.Zero if size == 1 else sympy.sympify(place)
            for place, size in zip(index, array.shape, strict=True)
        )
        axes = axes_of(index)
        outer = self._conditions
        conditions = dict.fromkeys([*outer, *conjuncts(when)])
        self._conditions = tuple(c for c in conditions if c.axes & axes or not c.axes)
        key = index, self._conditions
        try:
            if key not in self.reads.get(array, ()):
                element = self._load if array in self.buffers else self._inline
                value = element(array, index)
                self.reads.setdefault(array, {})[key] = value
        finally:
            self._conditions = outer
        return self.reads[array][key]

    def _inline(self, array: Array, index: Index) -> Expr:
        if array.body is None or (self._depth > _DEEPEST and not array.is_view):
            raise NotInlinedError([array])
        self._depth += 1
        value = self.compute(array, index)
        self._depth -= 1
        places = {_pattern(other) for other, _ in self.reads.get(array, ())} | {_pattern(index)}
        again = array in self.computed_before
        if self.picks_freely and lookups_in(index):
            return value
        if not array.is_view and (again or len(places) > 1):
            loads = _loads(value)
            if again:
                # A store and a load cost less than repeating this much.
                is_too_much = loads >= 3 or _reduces(value)
            elif self._places_differ:
                # Nothing is repeated, but windows of windows would multiply the kernel's length.
                is_too_much = loads >= 16 and loads * len(places) > 64
            else:
                is_too_much = loads >= 3 and loads * len(places) >= 12
            if is_too_much:
                raise NotInlinedError([array])
        return value

    def compute(self, array: Array, index: Index) -> Expr:
        assert array.body is not None
        self._computing.append(array)
        value = cast(array.body(self, index), working(array.dtype))
        self._computing.pop()
        value = self._in_place_of(value, exactly(value)) if array.is_exact else value
        value = self._in_place_of(value, settled(value)) if array.is_settled else value
        value = rounded(value, array.dtype) if array.is_rounded else value
        label = self.labels.setdefault(value, Label(None, array.origin, array))
        # A view renames what was only loaded, and leaves the name of what was computed.
        if array.name and (not label.name or (array.is_view and not label.origin)):
            label.name = array.name
        elif array.name and array.is_view:
            label.views += (array.name,)
        return value

    def _in_place_of(self, old: Expr, new: Expr) -> Expr:
        if new is not old and (label := self.labels.pop(old, None)):
            self.labels.setdefault(new, label)
        return new

    def _load(self, array: Array, index: Index) -> Expr:
        buffer = self.buffers[array]
        mask = every([*self._conditions, *(found.in_range for found in lookups_in(index))])
        value = cast(load(buffer, index, mask), working(array.dtype))
        self.labels.setdefault(value, Label())
        return value

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        """For reads at places that never overlap, so that inlining computes nothing twice."""
        before, self._places_differ = self._places_differ, True
        try:
            yield
        finally:
            self._places_differ = before

    def from_memory(self, array: Array, index: Index) -> Expr:
        """An element of an array that is to have a kernel of its own."""
        if array not in self.buffers:
            raise NotInlinedError([array])
        return self(array, index)

    def running(self, kind: str, terms: Array, index: Index, dim: int) -> Expr:
        """An element of the array that is being computed, which scans `terms` along `dim`."""
        array, place, outer = self._computing[-1], index[dim], self._conditions
        axis = _sweeping_axis(place)
        others = axes_of(index[:dim] + index[dim + 1 :])
        if axis is None or axis in others or any(c.axes > {axis} for c in outer):
            raise NotInlinedError([array])
        # An element that nobody asks for still counts towards the later ones.
        self._conditions = tuple(c for c in outer if axis not in c.axes)
        inside = within(position(place), terms.shape[dim])
        term = self(terms, index, when=inside)
        self._conditions = outer
        term = where(inside, term, identity(kind, term.dtype))
        value = scan(kind, term, axis, reverse=place.coeff(axis) == -1)
        self.labels.setdefault(value, Label(None, array.origin, array))
        return value

    def broadcast(self, array: Array, index: Index, when: Expr = TRUE) -> Expr:
        """The element of `array` that broadcasting pairs with `index`."""
        return self(array, index[len(index) - len(array.shape) :], when)


def _loads(value: Expr) -> int:
    """What is broadcast, such as a norm's statistics, comes from the cache and does not count."""
    return sum(x.op == "load" and bool(x.axes) and x.axes >= value.axes for x in walk([value]))


def _reduces(value: Expr) -> bool:
    return any(part.op in ("reduce", "scan") for part in walk([value]))


def _sweeping_axis(place: Size) -> Axis | None:
    """The axis that takes `place` through every index from 0 up, in either direction."""
    if len(axes_in(place)) != 1 or lookups_in([place]):
        return None
    (axis,) = axes_in(place)
    step = place.coeff(axis)
    if step not in (1, -1) or axes_in(place - step * axis):
        return None
    lowest = sympy.expand(place.xreplace({axis: 0 if step == 1 else axis.size - 1}))
    return axis if sympy.sympify(lowest).is_nonpositive else None


@functools.lru_cache(maxsize=1 << 14)
def _pattern(index: Index) -> Index:
    """`index` without the identity of its axes: the passes over one row read one place."""
    return tuple(place.xreplace(dict.fromkeys(axes_in(place), _ANY_AXIS)) for place in index)
