"""Ops that only move elements: each is a substitution of indices, and padding is a mask."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import (
    Expr,
    apply,
    bitcast,
    cast,
    const,
    every,
    position,
    rounded,
    where,
)
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.graph.nodes import View
from tritonize.graph.sizes import Div, Mod, Pick, Size, flatten, product, same, unflatten


def _with(index: Index, dim: int, place: Size) -> Index:
    dim %= len(index)
    return (*index[:dim], place, *index[dim + 1 :])


def reshaped(index: Index, shape: Index, source: Index) -> Index:
    """The index into `source` that lies at the same row-major position as `index` in `shape`."""
    result: list[Size] = []
    start = 0
    # Runs of dimensions with equal products are independent, which keeps the indices simple.
    for end in range(1, len(shape) + 1):
        done = len(result)
        for stop in range(done + 1, len(source) + 1):
            if same(product(shape[start:end]), product(source[done:stop])):
                result += unflatten(flatten(index[start:end], shape[start:end]), source[done:stop])
                start = end
                break
    return (*result, *unflatten(flatten(index[start:], shape[start:]), source[len(result) :]))


def source_index(view: View, index: Index, shape: Index, source: Index) -> Index:
    """Where an element of a view of the given shape lies in the tensor that it views."""
    if view.kind == "slice":
        dim, start, _, step = view.args
        return _with(index, dim, start + index[dim] * step)
    if view.kind == "select":
        dim, place = view.args
        return (*index[:dim], place, *index[dim:])
    if view.kind == "permute":
        return tuple(index[view.args[0].index(dim)] for dim in range(len(source)))
    if view.kind == "diagonal":
        offset, first, second, _ = view.args
        along, others = {first: max(-offset, 0), second: max(offset, 0)}, iter(index)
        return tuple(
            index[-1] + along[k] if k in along else next(others) for k in range(len(source))
        )
    if view.kind == "unfold":
        dim, _, step, _ = view.args
        return _with(index[:-1], dim, index[dim] * step + index[-1])
    if view.kind == "reshape":
        return reshaped(index, shape, source)
    return index[len(index) - len(source) :]  # expand, or a step that moves nothing


def _moved(x: Array, move: Callable[[Index], Sequence[Size]]) -> Body:
    return lambda read, index: read(x, move(index))


def _view(call: Call, x: Array, view: View) -> Body:
    if view.kind == "view":
        if torch.bool in (x.dtype, call.dtype):
            raise UnsupportedError
        return lambda read, index: bitcast(cast(read(x, index), x.dtype), call.dtype)
    return _moved(x, lambda index: source_index(view, index, call.shape, x.shape))


def _between(place: Size, start: Size, end: Size) -> Expr:
    return (position(place) >= position(start)) & (position(place) < position(end))


def _update(call: Call, x: Array, view: View, part: Array) -> Body:
    dim, start = view.args[:2]

    def body(read: Reader, index: Index) -> Expr:
        if view.kind == "diagonal":
            offset, first, second, _ = view.args
            inside = apply("eq", position(index[first] + offset), position(index[second]))
            within = tuple(i for k, i in enumerate(index) if k not in (first, second))
            within += (index[first if offset >= 0 else second],)
            return where(inside, read(part, within, when=inside), read(x, index))
        if view.kind == "select":
            inside = apply("eq", position(index[dim]), position(start))
            within = (*index[:dim], *index[dim + 1 :])
        else:
            length, step = view.args[2:]
            inside = _between(index[dim], start, start + (length - 1) * step + 1)
            inside &= apply("eq", position(Mod(index[dim] - start, step)), 0)
            within = _with(index, dim, Div(index[dim] - start, step))
        return where(inside, read(part, within, when=inside), read(x, index))

    return body


def _cat(call: Call, tensors: list[Array], dim: int) -> Body:
    parts = [x for x in tensors if len(x.shape) == len(call.shape) and x.shape[dim] != 0]

    def body(read: Reader, index: Index) -> Expr:
        result, end = None, sympy.Add(*(x.shape[dim] for x in parts))
        for x in reversed(parts):
            start = end - x.shape[dim]
            inside = _between(index[dim], start, end)
            value = cast(read(x, _with(index, dim, index[dim] - start), when=inside), call.working)
            before_end = position(index[dim]) < position(end)
            result, end = where(before_end, value, result) if result else value, start
        return result or const(0, call.working)

    return body


def _stack(call: Call, tensors: list[Array], dim: int) -> Body:
    dim %= len(call.shape)

    def body(read: Reader, index: Index) -> Expr:
        # The parts do not vary along `dim`, so each is loaded once for all of it.
        within = (*index[:dim], *index[dim + 1 :])
        *others, result = (cast(read(x, within), call.working) for x in tensors)
        for k, value in reversed(list(enumerate(others))):
            result = where(apply("eq", position(index[dim]), k), value, result)
        return result

    return body


_BORDERS: dict[str, Callable[[Size, Size], Size]] = {
    "reflect": lambda i, n: Pick(i, 0, -i, Pick(i, n, i, 2 * n - 2 - i)),
    "replicate": lambda i, n: Pick(i, 0, 0, Pick(i, n, i, n - 1)),
    "circular": lambda i, n: Pick(i, 0, i + n, Pick(i, n, i, i - n)),
}


def _pad(call: Call, x: Array, widths: list, mode: str, value: Any) -> Body:
    before = [0] * (len(x.shape) - len(widths) // 2) + widths[-2::-2]
    if mode == "circular" and any(sympy.sympify(width).is_negative for width in widths):
        raise UnsupportedError

    def body(read: Reader, index: Index) -> Expr:
        places = [place - width for place, width in zip(index, before, strict=True)]
        if mode != "constant":
            return read(x, map(_BORDERS[mode], places, x.shape))
        inside = every(_between(i, 0, size) for i, size in zip(places, x.shape, strict=True))
        fill = rounded(const(0 if value is None else value, call.working), call.dtype)
        return where(inside, read(x, places, when=inside), fill)

    return body


def _roll(call: Call, x: Array, shifts: list, dims: list[int]) -> Body:
    def rolled(place: Size, shift: Size, size: Size) -> Size:
        if shift in (1, -1):
            return _BORDERS["circular"](place - shift, size)
        shift = Mod(shift, sympy.Max(size, 1))
        return Pick(place, shift, place - shift + size, place - shift)

    def move(index: Index) -> Index:
        if not dims:
            flat = rolled(flatten(index, x.shape), shifts[0], product(x.shape))
            return unflatten(flat, x.shape)
        for shift, dim in zip(shifts, dims, strict=True):
            index = _with(index, dim, rolled(index[dim], shift, x.shape[dim]))
        return index

    return _moved(x, move)


def _flip(call: Call, x: Array, dims: list[int]) -> Body:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    return _moved(
        x, lambda index: [x.shape[k] - 1 - i if k in flipped else i for k, i in enumerate(index)]
    )


def _repeat(call: Call, x: Array, repeats: list) -> Body:
    return _moved(x, lambda index: list(map(Mod, index[len(index) - len(x.shape) :], x.shape)))


def _repeat_interleave(call: Call, x: Array, repeats: Any, dim: int | None, **_: Any) -> Body:
    if dim is None:
        return _moved(x, lambda index: unflatten(Div(index[0], repeats), x.shape))
    return _moved(x, lambda index: _with(index, dim, Div(index[dim], repeats)))


def _triangle(keep: str) -> Lowering:
    def lowering(call: Call, x: Array, diagonal: Any) -> Body:
        return lambda read, index: where(
            apply(keep, position(index[-1]), position(index[-2] + diagonal)), read(x, index), 0
        )

    return lowering


LOWERINGS: dict[str, Lowering] = {
    "view": _view,
    "update": _update,
    "cat": _cat,
    "stack": _stack,
    "pad": _pad,
    "constant_pad_nd": lambda call, x, widths, value: _pad(call, x, widths, "constant", value),
    "roll": _roll,
    "flip": _flip,
    "repeat": _repeat,
    "repeat_interleave.self_int": _repeat_interleave,
    "tril": _triangle("le"),
    "triu": _triangle("ge"),
}
