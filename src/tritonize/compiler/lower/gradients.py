"""The ops of a backward pass that `graph/parts` leaves whole, or makes itself."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import sympy

from tritonize.compiler.arrays import Array, Index, Reader
from tritonize.compiler.expr import (
    Expr,
    apply,
    cast,
    conjuncts,
    const,
    every,
    position,
    reduce,
    where,
    within,
)
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.elementwise import Formula, lifted
from tritonize.compiler.lower.pooling import Adaptive, Fixed
from tritonize.compiler.lower.reductions import Along
from tritonize.graph.sizes import Axis, Div, flatten, new_axis, product, quotient
from tritonize.graph.windows import Sliding, slidings


def _gelu(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        gain = math.sqrt(2 / math.pi)
        bent = f.tanh(gain * (x + 0.044715 * x * x * x))
        slope = gain * (1 + 3 * 0.044715 * x * x)
        return grad * (0.5 * (1 + bent) + 0.5 * x * (1 - bent * bent) * slope)
    density = f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * density)


def _silu(grad: Expr, x: Expr) -> Expr:
    return grad * f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x)))


def _mish(grad: Expr, x: Expr) -> Expr:
    bent = f.tanh(f.log1p(f.exp(x)))
    return grad * (bent + x * f.sigmoid(x) * (1 - bent * bent))


def _elu(grad: Expr, alpha: Expr, scale: Expr, gain: Expr, is_result: Expr, x: Expr) -> Expr:
    below = x + alpha * scale if is_result.detail else alpha * scale * f.exp(x * gain)
    return grad * where(x <= 0, gain * below, scale)


def _logit(grad: Expr, x: Expr, eps: Expr | None = None) -> Expr:
    slope = grad / (x * (1 - x))
    if eps is None:
        return where((x < 0) | (x > 1), math.nan, slope)
    return where((x < eps) | (x > 1 - eps), 0, slope)


# By the name of the forward op. At a kink, each takes the side that PyTorch takes.
SLOPES: dict[str, Formula] = {
    "threshold": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "sigmoid": lambda grad, y: grad * (1 - y) * y,
    "tanh": lambda grad, y: grad * (1 - y * y),
    "gelu": _gelu,
    "silu": _silu,
    "mish": _mish,
    "elu": _elu,
    "logit": _logit,
    "leaky_relu": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "hardtanh": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "hardsigmoid": lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0),
    "hardswish": lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)),
    "softplus": lambda grad, x, beta, limit: where(
        x * beta > limit, grad, grad * f.sigmoid(x * beta)
    ),
    **dict.fromkeys(
        ["softshrink", "hardshrink"], lambda grad, x, width: where(f.absolute(x) <= width, 0, grad)
    ),
}


def _closed_sum(term: Expr, axis: Axis) -> Expr | None:
    """The sum along `axis` without a loop, where the terms are alike but for a picked one."""
    if axis not in term.axes:
        return term * const(axis.size, term.dtype)
    moving = [arg for arg in term.args if axis in arg.axes]
    if term.op == "cast" and moving[0].dtype.is_floating_point:
        while term.op == "cast" and term.args[0].dtype.is_floating_point:
            term = term.args[0]
        return _closed_sum(term, axis) if term.dtype.itemsize >= 4 else None
    if term.op in ("add", "sub", "neg"):
        sums = [_closed_sum(arg, axis) for arg in term.args]
        return apply(term.op, *(cast(x, term.dtype) for x in sums if x)) if all(sums) else None
    if term.op != "where" or moving != [term.args[0]] or term.args[2] is not const(0, term.dtype):
        return None
    conditions = conjuncts(term.args[0])
    picks = [condition for condition in conditions if axis in condition.axes]
    if len(picks) != 1 or picks[0].op != "eq":
        return None
    place, label = picks[0].args
    if place is not position(axis) or axis in label.axes:
        return None
    others = [condition for condition in conditions if condition is not picks[0]]
    return where(every([*others, within(label, axis.size)]), term.args[1], 0)


def _sparse_sum(call: Call, x: Array, dim: int) -> Body:
    """A sum that is likely to have one term, as that of a loss's gradient over the classes has."""
    along = Along.of(call, x, dim)
    total, axis = along.reduced(None, "sum", along.value), new_axis(along.count)

    def body(read: Reader, index: Index) -> Expr:
        at = tuple(axis if k in along.dims else place for k, place in enumerate(index))
        with read.once():
            term = along.value(read, at)
        return term if axis == 0 else _closed_sum(term, axis) or read(total, index)

    return body


def _unpool(call: Call, grad: Array, rank: int, settings: list[Any]) -> Body:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = settings
    moves = slidings(rank, kernel, stride, padding, 1, ceil_mode)
    spans = [Fixed(m, n, counts_padding) for m, n in zip(moves, call.shape[-rank:], strict=True)]

    def share(read: Reader, index: Index, window: Index, inside: Expr) -> Expr:
        size = divisor or product(x.length(at) for x, at in zip(spans, window[-rank:], strict=True))
        return where(inside, read(grad, window, when=inside) / const(size, call.working), 0)

    return _over_windows(grad, moves, share)


def _max_unpool(call: Call, grad: Array, rank: int, settings: list[Any]) -> Body:
    *geometry, winners = settings

    def share(read: Reader, index: Index, window: Index, inside: Expr) -> Expr:
        place = position(flatten(index[-rank:], call.shape[-rank:]))
        has_won = f.equal(read(winners, window, when=inside), place)
        return where(inside & has_won, read(grad, window, when=inside), 0)

    return _over_windows(grad, slidings(rank, *geometry), share)


def _over_windows(
    grad: Array, moves: list[Sliding], share: Callable[[Reader, Index, Index, Expr], Expr]
) -> Body:
    """An element takes a share from each of the few windows that cover it."""
    rank, widths = len(moves), [(move.taps - 1) * move.dilation + 1 for move in moves]
    reaches = [math.ceil(width / move.stride) for width, move in zip(widths, moves, strict=True)]
    is_unrolled = math.prod(reaches) <= 32
    axes = [] if is_unrolled else [new_axis(sympy.Integer(reach)) for reach in reaches]

    def one(read: Reader, index: Index, back: Any) -> Expr:
        windows, checks = [], []
        for move, width, place, steps, count in zip(
            moves, widths, index[-rank:], back, grad.shape[-rank:], strict=True
        ):
            windows.append(at := Div(place + move.padding, move.stride) - steps)
            checks.append(within(position(at), count))
            checks.append(position(place + move.padding - at * move.stride) < width)
        return share(read, index, (*index[:-rank], *windows), every(checks))

    def body(read: Reader, index: Index) -> Expr:
        backs = itertools.product(*map(range, reaches)) if is_unrolled else [axes]
        shares = [one(read, index, back) for back in backs]
        return reduce("sum", functools.reduce(Expr.__add__, shares), axes)

    return body


def _adaptive_unpool(call: Call, grad: Array, rank: int, settings: list[Any]) -> Body:
    spans = list(map(Adaptive, call.shape[-rank:], grad.shape[-rank:]))
    reaches = [
        sympy.S.One if quotient(x.size, x.count) is not None else Div(x.count - 1, x.size) + 2
        for x in spans
    ]
    axes = list(map(new_axis, reaches))

    def body(read: Reader, index: Index) -> Expr:
        windows, checks = [], []
        for span, place, step in zip(spans, index[-rank:], axes, strict=True):
            windows.append(at := Div(place * span.count, span.size) + step)
            checks.append(position(at * span.size) < position((place + 1) * span.count))
        value = read(grad, (*index[:-rank], *windows), when=every(checks))
        size = product(span.length(at) for span, at in zip(spans, windows, strict=True))
        return reduce("sum", where(every(checks), value / const(size, call.working), 0), axes)

    return body


def _retype(call: Call, x: Array) -> Body:
    return lambda read, index: call.operand(read, x, index)


CHEAP: dict[str, Lowering] = {
    **{f"{name}_backward": lifted(slope, lambda c, _: c.operand) for name, slope in SLOPES.items()},
    "retype": _retype,
    "new_empty_strided": lambda call, *_, **options: lambda read, index: const(0, call.working),
}
LOWERINGS: dict[str, Lowering] = {
    **CHEAP,
    "stored": lambda call, x: lambda read, index: read.from_memory(x, index),
    "sparse_sum": _sparse_sum,
    "max_unpool": _max_unpool,
    "unpool": _unpool,
    "adaptive_unpool": _adaptive_unpool,
}
