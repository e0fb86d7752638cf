"""Max and average pooling: a small window is shifted loads, and a large one a reduction."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import TRUE, Expr, const, every, position, reduce, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.reductions import Averaged
from tritonize.graph.sizes import Axis, Div, Mod, Pick, Size, flatten, new_axis, product, quotient
from tritonize.graph.windows import Sliding, slidings

_MOST_LOADS = 32
_COMBINE = {"sum": Expr.__add__, "max": f.maximum, "min": f.minimum}
_NOWHERE = 2**63 - 1


class _Span(Protocol):
    """The windows along one dimension. `at` is the place of one in the result."""

    @property
    def taps(self) -> Size: ...

    @property
    def overlaps(self) -> bool: ...

    def tap(self, at: Size, number: Size) -> tuple[Size, Expr]:
        """Where it lies in the input, and whether it counts."""

    def first(self, at: Size) -> Size:
        """The first place that is not in the padding before the input."""

    def length(self, at: Size) -> Size:
        """What an average divides by."""


@dataclass(frozen=True)
class Fixed:
    move: Sliding
    size: Size
    counts_padding: bool = True

    @property
    def taps(self) -> Size:
        return sympy.Integer(self.move.taps)

    @property
    def overlaps(self) -> bool:
        return self.move.stride < self.move.taps * self.move.dilation

    def _start(self, at: Size) -> Size:
        return at * self.move.stride - self.move.padding

    def _may_pass_end(self, number: Size, slack: int = 0) -> bool:
        last = number if number.is_Integer else self.move.taps - 1
        return bool(self.move.overhang - self.move.padding + last * self.move.dilation >= slack)

    def tap(self, at: Size, number: Size) -> tuple[Size, Expr]:
        place = self._start(at) + number * self.move.dilation
        before_end = position(place) < position(self.size) if self._may_pass_end(number) else TRUE
        return place, (position(place) >= 0) & before_end

    def first(self, at: Size) -> Size:
        start, step = self._start(at), self.move.dilation
        return Pick(start, 0, Mod(start + self.move.padding * step, step), start)

    def length(self, at: Size) -> Size:
        slack = self.move.padding * self.counts_padding
        start = self._start(at)
        end, limit = start + self.taps, self.size + slack
        if self._may_pass_end(self.taps - 1, slack):
            end = Pick(end, limit, end, limit)
        return end - (start if self.counts_padding else self.first(at))


@dataclass(frozen=True)
class Adaptive:
    size: Size
    count: Size

    @property
    def _even(self) -> Size | None:
        return quotient(self.size, self.count)

    @property
    def taps(self) -> Size:
        if self._even is not None:
            return self._even
        longest = Div(self.size + 2 * self.count - 2, self.count)
        return Pick(Mod(self.size, self.count), 1, Div(self.size, self.count), longest)

    @property
    def overlaps(self) -> bool:
        return self._even is None

    def tap(self, at: Size, number: Size) -> tuple[Size, Expr]:
        counts = position(number) < position(self.length(at)) if self.overlaps else TRUE
        return self.first(at) + number, counts

    def first(self, at: Size) -> Size:
        return Div(at * self.size, self.count)

    def length(self, at: Size) -> Size:
        if self._even is not None:
            return self._even
        return Div((at + 1) * self.size + self.count - 1, self.count) - self.first(at)


@dataclass(frozen=True)
class _Pool:
    call: Call
    x: Array
    spans: Sequence[_Span]

    def __post_init__(self) -> None:
        if not self.x.dtype.is_floating_point or 0 in self._pooled(self.x.shape + self.call.shape):
            raise UnsupportedError

    def _pooled(self, index: Index) -> Index:
        return index[-len(self.spans) :]

    def _give_roles(self, index: Index) -> None:
        roles = ["image", "channel", *(f"out_{way}" for way in "dhw"[-len(self.spans) :])]
        for axis, role in zip(index, roles[-len(index) :], strict=True):
            if type(axis) is Axis:
                axis.role = axis.role or role

    def _reduced(self) -> list[int]:
        """The spans that a reduction runs along, outermost in memory first. The rest unroll.

        Unrolling all but the innermost gives a lane several loads for each address it works out.
        """
        lead = len(self.x.shape) - len(self.spans)
        dims = [dim - lead for dim in self.x.order or range(len(self.x.shape)) if dim >= lead]
        for kept in (len(dims), len(dims) - 1):
            loads = product(self.spans[k].taps for k in dims[:kept])
            if loads.is_Integer and loads <= _MOST_LOADS:
                return dims[kept:]
        return dims

    def _fold(
        self, kind: str, term: Callable[[Reader, Index, Expr, Size], Expr], empty: Any, dtype: Any
    ) -> Array:
        """Combine `term(read, index, element, its place in the plane)` over each window."""
        axes = {k: new_axis(self.spans[k].taps) for k in self._reduced()}
        numbers = [
            [axes[k]] if k in axes else list(map(sympy.Integer, range(span.taps)))
            for k, span in enumerate(self.spans)
        ]
        overlaps = any(span.overlaps for span in self.spans)

        def one(read: Reader, index: Index, tap: Index) -> Expr:
            parts = zip(self.spans, self._pooled(index), tap, strict=True)
            places, conditions = zip(*(span.tap(at, n) for span, at, n in parts), strict=True)
            inside = every(conditions)
            with contextlib.nullcontext() if overlaps else read.once():
                value = read(self.x, (*index[: -len(places)], *places), when=inside)
            place = flatten(places, self._pooled(self.x.shape))
            return where(inside, term(read, index, value, place), empty)

        def body(read: Reader, index: Index) -> Expr:
            self._give_roles(index)
            terms = [one(read, index, tap) for tap in itertools.product(*numbers)]
            return reduce(kind, functools.reduce(_COMBINE[kind], terms), axes.values())

        return self.call.step(None, self.call.shape, body, dtype)

    def average(self, divisor: int | None = None) -> Body:
        is_global = all(isinstance(span, Adaptive) and span.count == 1 for span in self.spans)
        if (
            is_global
            and isinstance(self.x.body, Averaged)
            and len(self.spans) == len(self.x.shape) - 2
        ):
            means = self.x.body.plane_means
            return lambda read, index: read(means, index)
        total = self._fold("sum", lambda read, index, value, place: value, 0, None)

        def body(read: Reader, index: Index) -> Expr:
            parts = zip(self.spans, self._pooled(index), strict=True)
            count = divisor or product(span.length(at) for span, at in parts)
            return read(total, index) / const(count, self.call.working)

        return body

    def maximum(self) -> list[Body]:
        """The values, and their places: of the last NaN, or else of the first that is largest."""
        peak = self._fold("max", lambda read, index, value, place: value, -math.inf, None)

        def rank(read: Reader, index: Index, value: Expr, place: Size) -> Expr:
            ordinary = where(f.equal(value, read(peak, index)), position(place), _NOWHERE)
            return where(f.is_nan(value), position(-1 - place), ordinary)

        best = self._fold("min", rank, _NOWHERE, torch.int64)

        def place(read: Reader, index: Index) -> Expr:
            found = read(best, index)
            # A dilated window may miss the input altogether.
            parts = zip(self.spans, self._pooled(index), strict=True)
            first = flatten([span.first(at) for span, at in parts], self._pooled(self.x.shape))
            found = where(f.equal(found, _NOWHERE), position(first), found)
            return where(found < 0, -1 - found, found)

        return [lambda read, index: read(peak, index), place]


def _max_pool(rank: int, with_places: bool) -> Lowering:
    def lowering(call: Call, x: Array, *settings: Any) -> Body | list[Body]:
        spans = list(map(Fixed, slidings(rank, *settings), x.shape[-rank:]))
        bodies = _Pool(call, x, spans).maximum()
        return bodies if with_places else bodies[0]

    return lowering


def _avg_pool(rank: int) -> Lowering:
    def lowering(call: Call, x: Array, kernel: Any, stride: Any, padding: Any, *rest: Any) -> Body:
        ceil_mode, counts_padding, *divisor = rest
        moves = zip(
            slidings(rank, kernel, stride, padding, 1, ceil_mode), x.shape[-rank:], strict=True
        )
        spans = [Fixed(move, size, counts_padding) for move, size in moves]
        return _Pool(call, x, spans).average(*divisor)

    return lowering


def _adaptive(finish: Callable[[_Pool], Body | list[Body]], rank: int) -> Lowering:
    return lambda call, x, _: finish(
        _Pool(call, x, list(map(Adaptive, x.shape[-rank:], call.shape[-rank:])))
    )


LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for rank in (1, 2, 3)
    for name, lowering in {
        f"max_pool{rank}d": _max_pool(rank, with_places=False),
        f"max_pool{rank}d_with_indices": _max_pool(rank, with_places=True),
        f"avg_pool{rank}d": _avg_pool(rank),
        f"adaptive_max_pool{rank}d": _adaptive(_Pool.maximum, rank),
        f"adaptive_avg_pool{rank}d": _adaptive(_Pool.average, rank),
        f"_adaptive_avg_pool{rank}d": _adaptive(_Pool.average, rank),
    }.items()
}
