"""Reductions over any axes."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, const, position, reduce, rounded, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.graph.sizes import Size, flatten, new_axis, product

Term = Callable[[Reader, Index], Expr]


@dataclass(frozen=True)
class Along:
    """Some dimensions of a tensor, and the reductions over them. These keep their dimensions."""

    call: Call
    x: Array
    dims: tuple[int, ...]

    @classmethod
    def of(cls, call: Call, x: Array, dims: Any = None) -> Self:
        rank = len(x.shape)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        return cls(call, x, tuple(sorted(dim % rank for dim in listed if rank)))

    @property
    def shape(self) -> Index:
        return tuple(sympy.S.One if k in self.dims else n for k, n in enumerate(self.x.shape))

    @property
    def count(self) -> Size:
        return product(self.x.shape[dim] for dim in self.dims)

    def value(self, read: Reader, index: Index) -> Expr:
        return cast(read(self.x, index), self.call.working)

    def reduced(self, name: str | None, kind: str, term: Term, dtype: Any = None) -> Array:
        axes = {dim: new_axis(self.x.shape[dim]) for dim in self.dims}
        in_memory = [axes[dim] for dim in self.x.order or self.dims if dim in axes]

        def body(read: Reader, index: Index) -> Expr:
            return reduce(
                kind, term(read, tuple(map(axes.get, range(len(index)), index))), in_memory
            )

        return self.call.step(name, self.shape, body, dtype, op=kind)

    def average(
        self, name: str | None, term: Term, count: Size | None = None, is_centre: bool = False
    ) -> Array:
        """A centre is divided exactly, since a norm magnifies its error in a constant row."""
        summed = name and re.sub("mean$", "total", re.sub("variance|mean_square", "squares", name))
        total = self.reduced(summed, "sum", term)
        divisor = const(self.count if count is None else count, self.call.working)
        divide = f.exact_ratio if is_centre else Expr.__truediv__
        return self.call.step(name, self.shape, lambda read, i: divide(read(total, i), divisor))

    def moments(self, correction: Any = 0) -> tuple[Array, Array, Array]:
        """Variance, mean and `x - mean`. That is squared, since E[x^2] - E[x]^2 cancels."""
        mean = self.average("mean", self.value, is_centre=True)
        centred = self.call.step(
            "centred", self.x.shape, lambda r, i: self.value(r, i) - r(mean, i)
        )
        count = sympy.Max(self.count - correction, 0) if correction != 0 else None
        variance = self.average("variance", lambda r, i: r(centred, i) * r(centred, i), count)
        return variance, mean, centred

    def exponentials(self) -> tuple[Array, Array]:
        """The maximum, and the sum of `exp(x - maximum)`."""
        peak = self.reduced("peak", "max", self.value)
        total = self.reduced(
            "total", "sum", lambda read, index: f.exp(self.value(read, index) - read(peak, index))
        )
        return peak, total

    def result(self, body: Array | Body) -> Body:
        """The op's result, which may have dropped the reduced dimensions."""

        def dropped(read: Reader, index: Index) -> Expr:
            if len(index) < len(self.shape):
                rest = iter(index)
                zero = sympy.S.Zero
                index = tuple(
                    zero if k in self.dims else next(rest) for k in range(len(self.shape))
                )
            return read(body, index) if isinstance(body, Array) else body(read, index)

        return dropped


@dataclass(frozen=True)
class Averaged:
    """The body of a tensor whose mean over each plane is known without reading its elements."""

    body: Body
    plane_means: Array
    """Of size 1 from the third dimension on."""

    def __call__(self, read: Reader, index: Index) -> Expr:
        return self.body(read, index)


def _total(kind: str, skip_nan: bool = False) -> Lowering:
    def lowering(call: Call, x: Array, dims: Any = None, keep: bool = False, **_: Any) -> Body:
        along = Along.of(call, x, dims)
        if kind == "sum" and x.dtype == torch.bool and call.dtype == torch.int64:
            return along.result(along.reduced(None, "count", lambda read, index: read(x, index)))
        # Triton widens the sum of a narrow integer type, so do it outright. It wraps alike.
        wide = call.working if call.dtype.is_floating_point else torch.int64

        def term(read: Reader, index: Index) -> Expr:
            value = read(x, index) if x.dtype == call.dtype else rounded(read(x, index), call.dtype)
            return cast(where(f.is_nan(value), 0, value) if skip_nan else value, wide)

        return along.result(along.reduced(None, kind, term, wide))

    return lowering


def _mean(call: Call, x: Array, dims: Any = None, keep: bool = False, **_: Any) -> Body:
    along = Along.of(call, x, dims)
    has_planes = {*along.dims} >= {*range(2, len(x.shape))}
    if isinstance(x.body, Averaged) and has_planes and x.dtype == call.dtype:
        along = Along(call, x.body.plane_means, along.dims)
    return along.result(along.average(None, along.value))


def _extremum(along: Along, kind: str, term: Term, dtype: torch.dtype) -> Array:
    wide = dtype if dtype.itemsize >= 4 else torch.int32
    return along.reduced(None, kind, lambda read, index: cast(term(read, index), wide), wide)


def _extreme(kind: str) -> Callable[..., Body]:
    def lowering(call: Call, x: Array, dims: Any = None, keep: bool = False) -> Body:
        along = Along.of(call, x, dims)
        return along.result(_extremum(along, kind, along.value, call.working))

    return lowering


def _extreme_and_place(kind: str) -> Callable[..., list[Body]]:
    def lowering(call: Call, x: Array, dim: int | None = None, keep: bool = False) -> list[Body]:
        along = Along.of(call, x, dim)
        dtype = torch.float32 if x.dtype.itemsize == 2 and x.dtype.is_floating_point else x.dtype

        def term(read: Reader, index: Index) -> Expr:
            return rounded(read(x, index), x.dtype)

        # The search has its own: stored values may come from a kernel that rounded another way.
        best, sought = (_extremum(along, kind, term, dtype) for _ in range(2))

        def place(read: Reader, index: Index) -> Expr:
            wins = f.attains(cast(term(read, index), best.dtype), read(sought, index))
            at = flatten([index[k] for k in along.dims], [x.shape[k] for k in along.dims])
            return where(wins, position(at), 2**63 - 1)

        first = along.reduced("first", "min", place, torch.int64)
        return [along.result(best), along.result(first)]

    return lowering


def _logical(everywhere: bool) -> Lowering:
    def lowering(call: Call, x: Array, dims: Any = None, keep: bool = False) -> Body:
        if dims == []:
            raise UnsupportedError  # here alone, an empty list means no dimension
        along = Along.of(call, x, dims)

        def term(read: Reader, index: Index) -> Expr:
            truth = cast(rounded(read(x, index), x.dtype), torch.bool)
            return ~truth if everywhere else truth

        count = along.reduced("count", "count", term, torch.int64)
        test = f.equal if everywhere else f.differs
        return along.result(lambda read, index: test(read(count, index), 0))

    return lowering


def _count_nonzero(call: Call, x: Array, dims: Any) -> Body:
    along = Along.of(call, x, dims)
    return along.result(
        along.reduced(None, "count", lambda r, i: cast(rounded(r(x, i), x.dtype), torch.bool))
    )


def _spread(root: bool, with_mean: bool) -> Lowering:
    def lowering(call: Call, x: Array, *args: Any, correction: Any = None, **_: Any) -> Any:
        # The older overloads are (unbiased) and (dims, unbiased, keepdim).
        dims = args[0] if args and not isinstance(args[0], bool) else None
        flags = [arg for arg in args if isinstance(arg, bool)]
        along = Along.of(call, x, dims)
        correction = int(all(flags[:1])) if correction is None else correction
        variance, mean, _centred = along.moments(correction)
        spread = along.result((lambda r, i: f.sqrt(r(variance, i))) if root else variance)
        return [spread, along.result(mean)] if with_mean else spread

    return lowering


def _logsumexp(call: Call, x: Array, dims: Any, keep: bool) -> Body:
    along = Along.of(call, x, dims)
    peak, total = along.exponentials()

    def body(read: Reader, index: Index) -> Expr:
        top = read(peak, index)
        return where(f.is_infinite(top), top, top + f.log(read(total, index)))

    return along.result(body)


def _norm(call: Call, x: Array, order: Any, dims: Any = None, keep: bool = False, **_: Any) -> Body:
    order = 2 if order is None else order
    if isinstance(order, sympy.Basic):
        raise UnsupportedError
    along, exponent = Along.of(call, x, dims), const(order, call.working)

    def term(read: Reader, index: Index) -> Expr:
        value = along.value(read, index)
        if order == 0:
            return cast(f.differs(value, 0), value.dtype)
        size = value if order == 2 else f.absolute(value)
        return size if math.isinf(order) else f.power(size, exponent)

    total = along.reduced(None, {math.inf: "max", -math.inf: "min"}.get(order, "sum"), term)
    if order == 0 or math.isinf(order):
        return along.result(total)
    inverse = const(1 / order, call.working)
    return along.result(lambda read, index: f.power(read(total, index), inverse))


LOWERINGS: dict[str, Lowering] = {
    "sum": _total("sum"),
    "nansum": _total("sum", skip_nan=True),
    "prod": _total("prod"),
    "mean": _mean,
    **dict.fromkeys(["max", "amax"], _extreme("max")),
    **dict.fromkeys(["min", "amin"], _extreme("min")),
    **dict.fromkeys(["max.dim", "max.dim_max"], _extreme_and_place("max")),
    **dict.fromkeys(["min.dim", "min.dim_min"], _extreme_and_place("min")),
    "argmax": lambda *args: _extreme_and_place("max")(*args)[1],
    "argmin": lambda *args: _extreme_and_place("min")(*args)[1],
    "aminmax": lambda call, x, dim, keepdim: [_extreme(k)(call, x, dim) for k in ("min", "max")],
    "any": _logical(everywhere=False),
    "all": _logical(everywhere=True),
    "count_nonzero": _count_nonzero,
    "var": _spread(root=False, with_mean=False),
    "std": _spread(root=True, with_mean=False),
    "var_mean": _spread(root=False, with_mean=True),
    "std_mean": _spread(root=True, with_mean=True),
    "logsumexp": _logsumexp,
    **dict.fromkeys(["linalg_vector_norm", "norm"], _norm),
}
