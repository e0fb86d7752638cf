"""Elementwise functions that take more than one primitive, with PyTorch's edge cases."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tritonize.compiler.expr import FALSE, Expr, apply, cast, const, where


def primitive(op: str) -> Callable[..., Expr]:
    return functools.partial(apply, op)


exp, log, log1p, expm1, tanh = map(primitive, ["exp", "log", "log1p", "expm1", "tanh"])
sqrt, rsqrt, floor, maximum, minimum = map(
    primitive, ["sqrt", "rsqrt", "floor", "maximum", "minimum"]
)
equal, differs = primitive("eq"), primitive("ne")


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.dtype.is_signed else x


def is_nan(x: Expr) -> Expr:
    return apply("isnan", x) if x.dtype.is_floating_point else FALSE


def attains(x: Expr, extreme: Expr) -> Expr:
    """Whether `x` may be where the extreme came from. A NaN is one."""
    return equal(x, extreme) | is_nan(x)


def is_infinite(x: Expr) -> Expr:
    return equal(absolute(x), math.inf) if x.dtype.is_floating_point else FALSE


def whole(op: str) -> Callable[..., Expr]:
    """A rounding function, which leaves integers alone."""
    return lambda x: apply(op, x) if x.dtype.is_floating_point else x


def round_to(x: Expr, decimals: Expr | None = None) -> Expr:
    if decimals is None or not x.dtype.is_floating_point:
        return whole("nearbyint")(x)
    scale = 10.0 ** abs(decimals.detail)
    if decimals.detail < 0:
        return apply("nearbyint", exact_ratio(x, const(scale, x.dtype))) * scale
    return exact_ratio(apply("nearbyint", x * scale), const(scale, x.dtype))


def exact_ratio(a: Expr, b: Expr) -> Expr:
    """For a quotient that is rounded next, or whose last bit would be magnified."""
    return apply("div_rn", a, b) if a.dtype == torch.float32 else a / b


def fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod" if a.dtype.is_floating_point else "rem", a, b)


def _on_wrong_side(rest: Expr, b: Expr) -> Expr:
    if b.op == "const":
        return rest < 0 if b.detail > 0 else rest > 0
    return differs(rest, 0) & differs(rest < 0, b < 0)


def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    return where(_on_wrong_side(rest, b), rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    ratio = exact_ratio(a - rest, b) if a.dtype.is_floating_point else apply("quot", a, b)
    ratio = where(_on_wrong_side(rest, b), ratio - 1, ratio)
    return (
        where(equal(b, 0), a / b, apply("nearbyint", ratio)) if a.dtype.is_floating_point else ratio
    )


def divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if rounding_mode == "trunc":
        is_float = a.dtype.is_floating_point
        return apply("trunc", exact_ratio(a, b)) if is_float else apply("quot", a, b)
    return a / b


def power(x: Expr, exponent: Expr) -> Expr:
    n = exponent.detail if exponent.op == "const" else None
    is_float = x.dtype.is_floating_point
    if n in (0.5, -0.5):
        return sqrt(x) if n > 0 else rsqrt(x)
    if n is not None and (n in range(-2, 9) or not is_float):
        return 1 / _repeated(x, int(-n)) if n < 0 else _repeated(x, int(n))
    return apply("pow", x, exponent) if is_float else _integer_power(x, exponent)


def _repeated(x: Expr, n: int) -> Expr:
    if n < 2:
        return x if n else const(1, x.dtype)
    half = _repeated(x, n // 2)
    return half * half * x if n % 2 else half * half


def _integer_power(x: Expr, exponent: Expr) -> Expr:
    wide = apply("integer_power", cast(x, torch.int64), cast(exponent, torch.int64))
    return cast(wide, x.dtype)


def clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def log_sigmoid(x: Expr) -> Expr:
    return minimum(x, 0) - log1p(exp(-absolute(x)))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def elu(x: Expr, alpha: Any, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return where(x > 0, x, alpha * expm1(x * input_scale)) * scale


def softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def logit(x: Expr, eps: Expr | None = None) -> Expr:
    x = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return log(x / (1 - x))


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    gap = end - start
    if weight.op == "const":
        near = abs(weight.detail) < 0.5
        return start + weight * gap if near else end - gap * (1 - weight.detail)
    return where(absolute(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def log_add_exp(a: Expr, b: Expr) -> Expr:
    return where(is_infinite(a) & equal(a, b), a, maximum(a, b) + log1p(exp(-absolute(a - b))))


def x_times(logarithm: Callable[[Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda x, y: where(equal(x, 0) & ~is_nan(y), 0, x * logarithm(y))


def ignoring_nan(choose: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: where(is_nan(a), b, where(is_nan(b), a, choose(a, b)))


def shift(op: str) -> Callable[[Expr, Expr], Expr]:
    """A count outside the type's width shifts every bit out. In Triton it is undefined."""

    def shifted(x: Expr, count: Expr) -> Expr:
        bits = torch.iinfo(x.dtype).bits
        if count.op == "const" and 0 <= count.detail < bits:
            return apply(op, x, count)
        gone = apply(op, x, bits - 1) if op == "shr" and x.dtype.is_signed else 0
        return where((count >= 0) & (count < bits), apply(op, x, count & (bits - 1)), gone)

    return shifted
