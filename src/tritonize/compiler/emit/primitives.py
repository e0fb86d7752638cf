"""How each primitive is written in Triton. `{name}` is a function that the file carries."""

import torch

from tritonize.compiler.expr import Expr

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "//", "rem": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}

_IN_LANGUAGE = """
    abs ceil cos div_rn erf exp exp2 floor log log2 rsqrt sigmoid sin sqrt sqrt_rn where
"""
_IN_LIBDEVICE = """
    acos acosh asin asinh atan atan2 atanh copysign cosh erfc erfinv expm1 fmod hypot lgamma log10
    log1p nearbyint pow sinh tan tanh trunc
"""
_CALLS = {
    **{name: f"tl.{name}" for name in _IN_LANGUAGE.split()},
    **{name: f"libdevice.{name}" for name in _IN_LIBDEVICE.split()},
    "isnan": "{is_nan}",
    "tf32": "{to_tf32}",
    "settled": "{settled}",
    "settled_product": "{settled_product}",
    "signbit": "{sign_bit}",
    "integer_power": "{integer_power}",
}
_COMBINERS = {
    "prod": "{multiply}",
    "logsumexp": "{log_add_exp}",
    "max": "{nan_maximum}",
    "min": "{nan_minimum}",
}
_ONE_INSTRUCTION = {"abs", "ceil", "copysign", "floor", "nearbyint", "trunc", "where"}
COSTLY = {*_IN_LANGUAGE.split(), *_IN_LIBDEVICE.split()} - _ONE_INSTRUCTION
"""Each takes a series of instructions, or the slow unit for special functions."""


def is_negative_zero(expr: Expr) -> bool:
    """No literal gives it: Triton reads -0.0 as 0.0."""
    return expr.op == "const" and repr(expr.detail) == "-0.0"


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def function_for(op: str, is_float: bool) -> str:
    if op in ("maximum", "minimum"):
        return f"{{nan_{op}}}" if is_float else f"tl.{op}"
    return _CALLS[op]


def reduction_call(reduction: Expr, value: str, axis: int, keep: bool) -> str:
    """The reduction of a block."""
    kind, keyword = reduction.detail[0], ", keep_dims=True" * keep
    if kind in ("sum", "count") or (kind != "prod" and not reduction.dtype.is_floating_point):
        return f"tl.{'sum' if kind == 'count' else kind}({value}, axis={axis}{keyword})"
    return f"tl.reduce({value}, {axis}, {_COMBINERS[kind]}{keyword})"


def scan_call(scan: Expr, value: str, axis: int) -> str:
    """The scan of a block."""
    kind, keyword = scan.detail[0], ", reverse=True" * scan.detail[2]
    if kind in ("sum", "prod"):
        return f"tl.cum{kind}({value}, axis={axis}{keyword})"
    return f"tl.associative_scan({value}, {axis}, {_COMBINERS[kind]}{keyword})"


def combined(scan: Expr, a: str, b: str) -> str:
    kind = scan.detail[0]
    if kind in ("sum", "prod"):
        return f"{a} {'*' if kind == 'prod' else '+'} {b}"
    return f"{_COMBINERS[kind]}({a}, {b})"


def accumulation(reduction: Expr, total: str, value: str) -> str:
    kind = reduction.detail[0]
    if kind in ("max", "min"):
        combine = function_for(f"{kind}imum", reduction.dtype.is_floating_point)
        return f"{total} = {combine}({total}, {value})"
    return f"{total} {'*' if kind == 'prod' else '+'}= {value}"
