"""Ops that read a tensor at the indices in another.

PyTorch raises for an index out of range. A kernel cannot without synchronising, so it reads
nothing there, and gives NaN, or 0 in a type that has no NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, every, lookup, position, where, within
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.graph.lookups import INDEX_TYPES, first_indexed
from tritonize.graph.sizes import Size, product, unflatten


def _wrapped(at: Expr, size: Size) -> Expr:
    """A negative index counts from the end."""
    at = cast(at, torch.int64)
    return where(at < 0, at + position(size), at)


def _or_nan(inside: Expr, value: Expr) -> Expr:
    return where(inside, value, math.nan if value.dtype.is_floating_point else 0)


def picked(read: Reader, x: Array, index: Sequence[Size | Expr]) -> Expr:
    """The element of `x` at an index of which some places are values."""
    places, checks = list(index), []
    for dim, place in enumerate(index):
        if isinstance(place, Expr):
            at = cast(place, torch.int64)
            places[dim] = lookup(at, x.shape[dim])
            checks.append(within(at, x.shape[dim]))
    return _or_nan(every(checks), read(x, places))


def _require_indices(x: Array, *indices: Array) -> None:
    if not x.shape or any(index.dtype not in INDEX_TYPES for index in indices):
        raise UnsupportedError


def _gather(call: Call, x: Array, dim: int, indices: Array, **_: Any) -> Body:
    _require_indices(x, indices)
    if len(indices.shape) != len(x.shape):
        raise UnsupportedError
    dim %= len(x.shape)
    return lambda read, i: picked(read, x, (*i[:dim], read(indices, i), *i[dim + 1 :]))


def _index_select(call: Call, x: Array, dim: int, indices: Array) -> Body:
    _require_indices(x, indices)
    if len(indices.shape) > 1:
        raise UnsupportedError
    dim %= len(x.shape)
    return lambda read, i: picked(
        read, x, (*i[:dim], read.broadcast(indices, i[: dim + 1]), *i[dim + 1 :])
    )


def _embedding(call: Call, table: Array, indices: Array, *_: Any) -> Body:
    """The other arguments change only the gradient."""
    _require_indices(table, indices)
    return lambda read, index: picked(read, table, (read(indices, index[:-1]), index[-1]))


def _take(call: Call, x: Array, indices: Array) -> Body:
    _require_indices(x, indices)
    size = product(x.shape)
    flat = Array((size,), x.dtype, lambda r, i: r(x, unflatten(i[0], x.shape)), op="view")
    return lambda read, index: picked(read, flat, [_wrapped(read(indices, index), size)])


def _take_along(call: Call, x: Array, indices: Array, dim: int | None) -> Body:
    _require_indices(x, indices)
    if dim is None:
        raise UnsupportedError
    dim %= len(x.shape)
    return lambda read, i: picked(
        read, x, (*i[:dim], _wrapped(read(indices, i), x.shape[dim]), *i[dim + 1 :])
    )


def _index(call: Call, x: Array, indices: list[Array | None]) -> Body:
    given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    _require_indices(x, *given.values())
    if not given:
        raise UnsupportedError
    start = first_indexed(indices)
    stop = start + max(len(tensor.shape) for tensor in given.values())

    def body(read: Reader, index: Index) -> Expr:
        shared, others = index[start:stop], iter(index[:start] + index[stop:])
        places = [
            _wrapped(read.broadcast(given[dim], shared), size) if dim in given else next(others)
            for dim, size in enumerate(x.shape)
        ]
        return picked(read, x, places)

    return body


LOWERINGS: dict[str, Lowering] = {
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "take": _take,
    "take_along_dim": _take_along,
    "index": _index,
}
