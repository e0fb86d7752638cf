"""Ops that compute each element from the same element of their operands."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import (
    COMPARISONS,
    TRUE,
    Expr,
    apply,
    cast,
    const,
    rounded,
    where,
    working,
)
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering

Formula = Callable[..., Expr]

_LIBRARY = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc erfinv lgamma hypot sigmoid neg maximum minimum mul
"""

# Operands arrive in the result's type, halves as float32.
SMOOTH: dict[str, Formula] = {
    **{name: f.primitive(name) for name in _LIBRARY.split()},
    "abs": f.absolute,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": f.divide,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "pow": f.power,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * (a / b),
    "lerp": f.lerp,
    "max.other": f.maximum,
    "min.other": f.minimum,
    "fmax": f.ignoring_nan(f.maximum),
    "fmin": f.ignoring_nan(f.minimum),
    "clamp": f.clamp,
    "clamp_min": f.maximum,
    "clamp_max": f.minimum,
    "copysign": f.primitive("copysign"),
    "logaddexp": f.log_add_exp,
    "logit": f.logit,
    "xlogy": f.x_times(f.log),
    "special_xlog1py": f.x_times(f.log1p),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "relu": lambda x: f.maximum(x, 0),
    "relu6": lambda x: f.clamp(x, 0, 6),
    "hardtanh": f.clamp,
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": f.elu,
    "celu": lambda x, alpha: f.elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: f.elu(x, 1.6732632423543772, 1.0507009873554805),
    "gelu": f.gelu,
    "silu": lambda x: x * f.sigmoid(x),
    "mish": lambda x: x * f.tanh(f.log1p(f.exp(x))),
    "softplus": f.softplus,
    "log_sigmoid": f.log_sigmoid,
    "hardsigmoid": lambda x: f.clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * f.clamp(x + 3, 0, 6) / 6,
    "softshrink": lambda x, width: where(f.absolute(x) <= width, 0, x - f.sign(x) * width),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "bitwise_not": operator.invert,
    **{f"bitwise_{name}": f.primitive(name) for name in ["and", "or", "xor"]},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__", "__ilshift__"], f.shift("shl")),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__", "__irshift__"], f.shift("shr")),
}

# These jump, so every half tensor that leads to one is rounded, as it would be in memory.
STEPPED: dict[str, Formula] = {
    **{name: f.whole(name) for name in ["floor", "ceil", "trunc"]},
    "round": f.round_to,
    "frac": lambda x: x - apply("trunc", x),
    "sign": f.sign,
    "sgn": f.sign,
    "fmod": f.fmod,
    "remainder": f.remainder,
    "floor_divide": f.floor_divide,
    **dict.fromkeys(["div.Tensor_mode", "div.Scalar_mode", "div.out_mode"], f.divide),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardshrink": lambda x, width: where(f.absolute(x) <= width, 0, x),
    "heaviside": lambda x, value: where(f.equal(x, 0), value, cast(x > 0, x.dtype)),
}

# Operands arrive rounded to the type that PyTorch promotes them to.
PREDICATES: dict[str, Formula] = {
    **{name: f.primitive(name) for name in COMPARISONS},
    "isnan": f.is_nan,
    "isinf": f.is_infinite,
    "isfinite": lambda x: f.absolute(x) < math.inf if x.dtype.is_floating_point else TRUE,
    "isposinf": lambda x: f.is_infinite(x) & (x > 0),
    "isneginf": lambda x: f.is_infinite(x) & (x < 0),
    "signbit": lambda x: apply("signbit", x) if x.dtype.is_floating_point else x < 0,
    "logical_not": lambda x: ~cast(x, torch.bool),
    "logical_and": lambda a, b: cast(a, torch.bool) & cast(b, torch.bool),
    "logical_or": lambda a, b: cast(a, torch.bool) | cast(b, torch.bool),
    "logical_xor": lambda a, b: apply("xor", cast(a, torch.bool), cast(b, torch.bool)),
}


def lifted(formula: Formula, operand: Callable[[Call, tuple], Callable[..., Expr]]) -> Lowering:
    def lowering(call: Call, *args: Any, **kwargs: Any) -> Body:
        convert = operand(call, args)

        def body(read: Reader, index: Index) -> Expr:
            def element(item: Any) -> Any:
                return item if item is None or isinstance(item, str) else convert(read, item, index)

            return formula(*map(element, args), **{k: element(v) for k, v in kwargs.items()})

        return body

    return lowering


def _promoted(call: Call, args: tuple) -> Callable[..., Expr]:
    def stand_in(item: Any) -> Any:
        if isinstance(item, Array):
            return torch.empty([1][: len(item.shape)], dtype=item.dtype, device="meta")
        return (1 if item.is_integer else 1.0) if isinstance(item, sympy.Basic) else item

    dtype = torch.result_type(stand_in(args[0]), stand_in(args[-1]))

    def convert(read: Reader, item: Any, index: Index) -> Expr:
        if isinstance(item, Array):
            return rounded(read.broadcast(item, index), dtype)
        return rounded(const(item, working(dtype)), dtype)

    return convert


def _converted(call: Call, source: Any) -> Body:
    if not isinstance(source, Array):
        return lambda read, index: rounded(const(source, call.working), call.dtype)
    if source.dtype == call.dtype:
        return lambda read, index: read.broadcast(source, index)

    return lambda read, i: rounded(rounded(read.broadcast(source, i), source.dtype), call.dtype)


def _to(call: Call, source: Array, *args: Any, **kwargs: Any) -> Body:
    return _converted(call, source)


def _where(call: Call, condition: Array, *choices: Any) -> Body:
    if not choices:
        raise UnsupportedError
    yes, no = (
        (lambda read, index, item=item: call.operand(read, item, index))
        if isinstance(item, Array)
        else _converted(call, item)
        for item in choices
    )

    def body(read: Reader, index: Index) -> Expr:
        chosen = cast(read.broadcast(condition, index), torch.bool)
        return where(chosen, yes(read, index), no(read, index))

    return body


def _index_put(call: Call, x: Array, indices: list, value: Array, accumulate: bool) -> Body:
    """`x[mask] = scalar`. With more values than one it is a scatter."""
    mask = indices[0]
    one_value = all(size == 1 for size in value.shape)
    if len(indices) > 1 or mask.dtype != torch.bool or accumulate or not one_value:
        raise UnsupportedError
    return lambda read, index: where(
        read(mask, index[: len(mask.shape)]),
        cast(read(value, [0] * len(value.shape)), call.working),
        read(x, index),
    )


def _nan_to_num(call: Call, x: Array, nan: Any, high: Any, low: Any) -> Body:
    if not call.dtype.is_floating_point:
        return _converted(call, x)
    largest = torch.finfo(call.dtype).max

    def body(read: Reader, index: Index) -> Expr:
        result = value = rounded(read(x, index), call.dtype)
        result = where(f.equal(value, math.inf), largest if high is None else high, result)
        result = where(f.equal(value, -math.inf), -largest if low is None else low, result)
        return where(f.is_nan(value), 0 if nan is None else nan, result)

    return body


def _glu(call: Call, x: Array, dim: int) -> Body:
    dim %= len(x.shape)

    def body(read: Reader, index: Index) -> Expr:
        gate = (*index[:dim], index[dim] + call.shape[dim], *index[dim + 1 :])
        with read.once():
            return read(x, index) * f.sigmoid(read(x, gate))

    return body


LOWERINGS: dict[str, Lowering] = {
    **{name: lifted(formula, lambda call, _: call.operand) for name, formula in SMOOTH.items()},
    **{name: lifted(formula, lambda call, _: call.operand) for name, formula in STEPPED.items()},
    **{name: lifted(formula, _promoted) for name, formula in PREDICATES.items()},
    **dict.fromkeys(["to", "_to_copy", "type_as", "clone", "lift_fresh_copy"], _to),
    **dict.fromkeys(["copy", "fill"], lambda call, x, source, *_: _converted(call, source)),
    "where": _where,
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "index_put": _index_put,
    "nan_to_num": _nan_to_num,
    "glu": _glu,
}
