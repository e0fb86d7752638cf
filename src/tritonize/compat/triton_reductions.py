"""Reductions and scans for the interpreter that combine whole arrays, not element by element."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tritonize.compat.triton_arithmetic import numpy_dtype
from tritonize.compat.triton_syntax import BranchOnBlock

_UFUNCS = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._prod_combine.fn: np.multiply,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return _reduce((input,), axis, combine_fn, keep_dims)[0]
    dtypes = [tensor.dtype for tensor in input]
    rank = len(input[0].shape)
    axis = tl.core._unwrap_if_constexpr(axis)
    arrays = [tensor.handle.data for tensor in input]
    arrays = [a.ravel() if axis is None else np.moveaxis(a, axis, 0) for a in arrays]

    if ufunc := _ufunc(combine_fn, dtypes[0]):
        arrays = [ufunc.reduce(_widened(arrays[0]), keepdims=True)]
    while len(arrays[0]) > 1:
        arrays = _combine(combine_fn, [a[::2] for a in arrays], [a[1::2] for a in arrays], dtypes)

    arrays = [a[0, ...] for a in arrays]
    if keep_dims:
        arrays = [np.expand_dims(a, tuple(range(rank)) if axis is None else axis) for a in arrays]
    return tuple(map(_tensor, arrays, dtypes))


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return _scan((input,), axis, combine_fn, reverse)[0]
    dtypes = [tensor.dtype for tensor in input]
    axis = tl.core._unwrap_if_constexpr(axis)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(tensor.handle.data, axis, 0)[order] for tensor in input]

    if ufunc := _ufunc(combine_fn, dtypes[0]):
        arrays = [ufunc.accumulate(_widened(arrays[0]))]
    else:
        for shift in (1 << bit for bit in range(len(arrays[0]).bit_length() - 1)):
            # Rolled and not sliced, because a block's size must stay a power of two.
            merged = _combine(combine_fn, [np.roll(a, shift, 0) for a in arrays], arrays, dtypes)
            arrays = [
                np.concatenate([done[:shift], rest[shift:]])
                for done, rest in zip(arrays, merged, strict=True)
            ]
    return tuple(map(_tensor, [np.moveaxis(a[order], 0, axis) for a in arrays], dtypes))


def _ufunc(combine_fn: Any, dtype: Any) -> np.ufunc | None:
    # Narrow types go the long way, which rounds at each step as a GPU does.
    return _UFUNCS.get(combine_fn.fn) if dtype.primitive_bitwidth >= 32 else None


def _widened(array: np.ndarray) -> np.ndarray:
    # NumPy adds serially along most axes, which errs far more than a GPU's tree.
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _combine(
    combine_fn: Any, left: Sequence[np.ndarray], right: Sequence[np.ndarray], dtypes: Sequence[Any]
) -> list[np.ndarray]:
    def call(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = combine_fn(*map(_tensor, operands, [*dtypes, *dtypes]))
        results = results if isinstance(results, tuple) else (results,)
        tensors = map(interpreter.interpreter_semantic.to_tensor, results)
        return [np.broadcast_to(tensor.handle.data, operands[0].size) for tensor in tensors]

    flat = [array.ravel() for array in (*left, *right)]
    try:
        results = call(flat)
    except BranchOnBlock:
        # On a GPU the function sees scalars, so it may branch on them.
        singles = [call([array[i, ...] for array in flat]) for i in range(flat[0].size)]
        results = [np.concatenate(column) for column in zip(*singles, strict=True)]
    return [result.reshape(left[0].shape) for result in results]


def _tensor(array: np.ndarray, dtype: Any) -> Any:
    data = np.ascontiguousarray(array).astype(numpy_dtype(dtype), copy=False)
    kind = tl.block_type(dtype, list(array.shape)) if array.ndim else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def install() -> None:
    for owner in (tl, tl.core, tl.tensor):
        owner.reduce = _reduce
        owner.associative_scan = _scan
