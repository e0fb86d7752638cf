"""Ops that make a tensor from nothing: constants, ranges and random numbers."""

import math
from typing import Any

import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import (
    Expr,
    apply,
    cast,
    const,
    position,
    random_bits,
    rounded,
    where,
)
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.graph.nodes import leaves
from tritonize.graph.sizes import flatten
from tritonize.problem.tensors import HALVES

# Up to here a constant tensor is a chain of selects, which fold when its index is fixed.
_LARGEST_CHAIN = 32


def _filled(call: Call, value: Any) -> Body:
    return lambda read, index: rounded(const(value, call.working), call.dtype)


def _fill_with(value: Any) -> Lowering:
    return lambda call, *args, **options: _filled(call, value)


def _fill_with_last(call: Call, *args: Any, **options: Any) -> Body:
    return _filled(call, args[-1])


def _constant(call: Call, values: Any) -> Body:
    numbers = list(leaves(values)) or [0]
    if len(numbers) > _LARGEST_CHAIN:
        raise UnsupportedError

    def body(read: Reader, index: Index) -> Expr:
        place, result = position(flatten(index, call.shape)), const(numbers[-1], call.working)
        for k, number in reversed(list(enumerate(numbers[:-1]))):
            result = where(f.equal(place, k), number, result)
        return result

    return body


def _arange(call: Call, *bounds: Any, **options: Any) -> Body:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if all(isinstance(item, int) or getattr(item, "is_integer", 0) is True for item in bounds):
        return lambda read, index: rounded(position(index[0] * step + start), call.dtype)
    return lambda read, index: rounded(
        const(index[0], torch.float64) * const(step, torch.float64) + const(start, torch.float64),
        call.dtype,
    )


def _linspace(call: Call, start: Any, end: Any, steps: Any, **options: Any) -> Body:
    if isinstance(start, Array) or isinstance(end, Array) or not call.dtype.is_floating_point:
        raise UnsupportedError

    def body(read: Reader, index: Index) -> Expr:
        first, last = const(start, call.working), const(end, call.working)
        gaps = f.maximum(const(call.shape[0] - 1, call.working), 1)
        step = f.exact_ratio(last - first, gaps)
        # From the nearer end, so that both ends are exact.
        rising = first + step * const(index[0], call.working)
        falling = last - step * const(call.shape[0] - 1 - index[0], call.working)
        return where(position(2 * index[0]) < position(call.shape[0]), rising, falling)

    return body


def _eye(call: Call, *sizes: Any, **options: Any) -> Body:
    return lambda read, index: f.equal(position(index[0]), position(index[1]))


def _uniform(call: Call, read: Reader, index: Index, draw: int = 0) -> Expr:
    """In [0, 1), on a grid as fine as the type's mantissa. Each `draw` is a stream of its own."""

    def bits(stream: int, count: int) -> Expr:
        seed = read(call.seed(), ()) + stream if stream else read(call.seed(), ())
        return apply("shr", random_bits(seed, flatten(index, call.shape)), 32 - count)

    if call.dtype == torch.float64:
        high, low = cast(bits(2 * draw, 26), call.dtype), cast(bits(2 * draw + 1, 27), call.dtype)
        return high * 2.0**-26 + low * 2.0**-53
    return cast(bits(draw, 24), torch.float32) * 2.0**-24


def _rand(call: Call, *args: Any, **options: Any) -> Body:
    def body(read: Reader, index: Index) -> Expr:
        value = _uniform(call, read, index)
        if call.dtype in HALVES:  # rounding may reach 1, which PyTorch turns into 0
            value = rounded(value, call.dtype)
            return where(value < 1, value, 0)
        return value

    return body


def _randn(call: Call, *args: Any, **options: Any) -> Body:
    def body(read: Reader, index: Index) -> Expr:
        radius = f.sqrt(-2 * f.log(1 - _uniform(call, read, index)))
        return radius * apply("cos", 2 * math.pi * _uniform(call, read, index, draw=1))

    return body


def _uniform_between(call: Call, x: Array, low: Any, high: Any, **options: Any) -> Body:
    def body(read: Reader, index: Index) -> Expr:
        start, end = const(low, call.working), const(high, call.working)
        value = rounded(start + (end - start) * _uniform(call, read, index), call.dtype)
        return where(value < rounded(end, call.dtype), value, start)

    return body


def _normal(call: Call, *args: Any, **options: Any) -> Body:
    # `x.normal_(mean, std)` has x first; `torch.normal(mean, std, size)` has the size last.
    mean, std = args[1:3] if len(args) == 3 and not isinstance(args[2], list | tuple) else args[:2]
    unit = _randn(call)
    return lambda read, index: (
        call.operand(read, mean, index) + call.operand(read, std, index) * unit(read, index)
    )


def _bernoulli(call: Call, x: Array, p: Any = None, **options: Any) -> Body:
    def body(read: Reader, index: Index) -> Expr:
        draw, chance = _uniform(call, read, index), x if p is None else p
        if isinstance(chance, Array):
            return draw < cast(read.broadcast(chance, index), draw.dtype)
        return draw < const(chance, draw.dtype)

    return body


def _dropout(call: Call, x: Array, p: float, train: bool) -> Body:
    scale = 1 / (1 - p) if p < 1 else 0
    return lambda read, index: (
        read(x, index) * where(_uniform(call, read, index) < p, 0, const(scale, call.working))
    )


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _fill_with(0)),
    **dict.fromkeys(["empty", "empty_like", "new_empty"], _fill_with(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _fill_with(1)),
    **dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor"], _fill_with_last),
    **dict.fromkeys(["rand", "rand_like"], _rand),
    **dict.fromkeys(["randn", "randn_like"], _randn),
    "uniform": _uniform_between,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "dropout": _dropout,
    "constant": _constant,
    "arange": _arange,
    "linspace": _linspace,
    "eye": _eye,
}
