"""Make the interpreter's arithmetic a GPU's: bfloat16, NaN in min and max, TF32, one-bit sums."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

_stock_numpy_dtype = interpreter._get_np_dtype
_stock = interpreter.InterpreterBuilder()
_numpy_dtypes: dict[str, np.dtype] = {}


def numpy_dtype(dtype: Any) -> np.dtype:
    """How the interpreter stores a Triton type. Triton builds its table again at each call."""
    scalar = dtype.scalar
    if scalar.name not in _numpy_dtypes:
        _numpy_dtypes[scalar.name] = _stock_numpy_dtype(scalar)
    return _numpy_dtypes[scalar.name]


def values_of(handle: Any) -> np.ndarray:
    """The numbers in a handle. NumPy has no bfloat16, so the interpreter keeps those as bits."""
    if handle.dtype.name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def handle_of(values: np.ndarray, dtype: Any) -> Any:
    """`values` rounded to a scalar Triton type."""
    if dtype.name != "bf16":
        return interpreter.TensorHandle(values.astype(numpy_dtype(dtype), copy=False), dtype)
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    bits = np.where(np.isnan(values), 0x7FFF, nearest_even)
    return interpreter.TensorHandle(bits.astype(np.uint16), dtype)


def _unary(arg: Any, op: Callable) -> Any:
    return handle_of(op(values_of(arg)), arg.dtype.scalar)


def _binary(lhs: Any, rhs: Any, op: Callable) -> Any:
    if lhs.data.dtype == np.bool_ and op in (np.add, np.subtract):
        op = np.bitwise_xor  # One-bit integers wrap.
    result = op(values_of(lhs), values_of(rhs))
    return handle_of(result, tl.int1 if result.dtype == np.bool_ else lhs.dtype.scalar)


def _cast(source: Any, dtype: Any) -> Any:
    return handle_of(values_of(source), dtype.scalar)


def _clamp(arg: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
    propagates = propagate_nan == ir.PROPAGATE_NAN.ALL
    larger, smaller = (np.maximum, np.minimum) if propagates else (np.fmax, np.fmin)
    return _binary(_binary(arg, low, larger), high, smaller)


def _fma(x: Any, y: Any, z: Any) -> Any:
    exact = values_of(x).astype(np.longdouble if z.dtype.is_fp64() else np.float64)
    return handle_of(exact * values_of(y) + values_of(z), z.dtype.scalar)


def _dot(a: Any, b: Any, accumulator: Any, precision: Any, imprecise_terms: int) -> Any:
    def operand(handle: Any) -> Any:
        if handle.dtype.is_bf16():
            return _cast(handle, tl.float32)
        if handle.dtype.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            truncated = handle.data.view(np.uint32) & 0xFFFFE000
            return handle_of(truncated.view(np.float32), tl.float32)
        return handle

    return _stock.create_dot(operand(a), operand(b), accumulator, precision, imprecise_terms)


def install() -> None:
    interpreter._get_np_dtype = numpy_dtype
    builder = interpreter.interpreter_builder
    builder.unary_op = _unary
    builder.binary_op = _binary
    builder.cast_impl = _cast
    builder.get_bf16 = lambda value: handle_of(np.array([value], np.float32), tl.bfloat16)
    builder.create_minnumf = functools.partial(_binary, op=np.fmin)
    builder.create_maxnumf = functools.partial(_binary, op=np.fmax)
    builder.create_clampf = _clamp
    builder.create_fma = _fma
    builder.create_dot = _dot
    builder.create_erf = functools.partial(_unary, op=scipy.special.erf)
    builder.create_rsqrt = functools.partial(_unary, op=lambda x: 1 / np.sqrt(x))
