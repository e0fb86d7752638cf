"""PyTorch's many view ops, each as one of a few steps, with the conditions under which it holds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tritonize.graph.nodes import View
from tritonize.graph.sizes import Div, Mod, Size, product, same
from tritonize.graph.symbols import Symbols

Shape = tuple[Size, ...]
Rule = Callable[[Symbols, Shape, dict[str, Any], list[Shape]], list[View | None]]
"""From the input's shape, the arguments and the results' shapes, to one step for each result."""


def _always(view: View | None) -> Rule:
    return lambda *_: [view]


def _contiguous(
    symbols: Symbols, shape: Shape, args: dict, results: list[Shape]
) -> list[View | None]:
    layout = args["memory_format"]  # the schema's default is an int
    return [View("contiguous", (torch.contiguous_format if isinstance(layout, int) else layout,))]


def _diagonal(
    symbols: Symbols, shape: Shape, args: dict, results: list[Shape]
) -> list[View | None]:
    offset, first, second = args["offset"], args["dim1"] % len(shape), args["dim2"] % len(shape)
    length = sympy.Min(shape[first] - max(-offset, 0), shape[second] - max(offset, 0))
    if not results[0][-1].has(sympy.Min):  # PyTorch has chosen a side by the example
        symbols.require_equal(results[0][-1], sympy.Max(length, 0))
    return [View("diagonal", (offset, first, second, results[0]))]


def _unfold(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    if not shape:
        return [View("reshape", (results[0],))]
    dim = args["dimension"] % len(shape)
    symbols.require(shape[dim] >= args["size"])
    return [View("unfold", (dim, args["size"], args["step"], results[0]))]


def _reshape(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    for size in results[0]:
        # A division that the input's sizes hold already, as after a pool, may have a remainder.
        for division in size.atoms(Div) - product(shape).atoms(Div):
            if symbols.traced(Mod(*division.args)) == 0:
                symbols.require_equal(Mod(*division.args), sympy.S.Zero)
    symbols.require_equal(product(shape), product(results[0]))
    return [View("reshape", (results[0],))]


def as_requested(symbols: Symbols, name: str, args: dict, result: torch.Tensor) -> torch.Tensor:
    """PyTorch's reshape keeps a size of its input, if the example has it equal to the new one."""
    source = args["self"]
    if name == "squeeze":
        return _without_ones(symbols, source, args, result)
    if name in ("view", "_unsafe_view", "reshape"):
        wanted = list(args["shape" if name == "reshape" else "size"])
    elif name in ("view_as", "reshape_as"):
        wanted = list(args["other"].shape)
    elif name == "unflatten":
        dim = args["dim"] % source.ndim
        wanted = [*source.shape[:dim], *args["sizes"], *source.shape[dim + 1 :]]
    elif name == "flatten" and source.ndim:
        start, stop = args["start_dim"] % source.ndim, args["end_dim"] % source.ndim + 1
        wanted = [*source.shape[:start], math.prod(source.shape[start:stop]), *source.shape[stop:]]
    else:
        return result
    sizes = list(map(symbols.of, wanted))
    given = [k for k, size in enumerate(sizes) if symbols.traced(size) != -1]
    if all(same(sizes[k], symbols.of(result.shape[k])) for k in given):
        return result
    known = math.prod(wanted[k] for k in given)
    shape = [size if k in given else source.numel() // known for k, size in enumerate(wanted)]
    return result.as_strided(shape, result.stride())


def _without_ones(
    symbols: Symbols, source: torch.Tensor, args: dict, result: torch.Tensor
) -> torch.Tensor:
    """PyTorch's squeeze keeps a size of 1 that depends on data, as that of `x[mask][:1]`."""
    named = _dims_to_squeeze(args, source.ndim)
    ones = {dim for dim in named if symbols.traced(symbols.of(source.shape[dim])) == 1}
    kept = [dim for dim in range(source.ndim) if dim not in ones]
    if len(kept) == result.ndim:
        return result
    return result.as_strided([source.shape[k] for k in kept], [source.stride(k) for k in kept])


def _dims_to_squeeze(args: dict, rank: int) -> list[int]:
    dims = args.get("dim", range(rank))
    return [dim % rank for dim in (dims if isinstance(dims, Sequence) else [dims])] if rank else []


def _squeeze(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    for dim in _dims_to_squeeze(args, len(shape)):
        symbols.decide(sympy.Eq(shape[dim], 1))
    return [View("reshape", (results[0],))]


def _expand(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    require_broadcast(symbols, shape, results[0])
    return [View("expand", (results[0],))]


def _permute(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    dims = list(range(len(shape)))
    if "dims" in args:
        dims = [dims[dim] for dim in args["dims"]]
    elif dims:
        first, second = args.get("dim0", 0), args.get("dim1", -1)
        dims[first], dims[second] = dims[second], dims[first]
    return [View("permute", (tuple(dims),))]


def _select(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    dim = args["dim"] % len(shape)
    index = sympy.sympify(args["index"])
    if symbols.decide(index < 0):
        index += shape[dim]
    symbols.require(index >= 0)
    symbols.require(index < shape[dim])
    return [View("select", (dim, index))]


def _slice(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    dim = args["dim"] % len(shape)
    size = shape[dim]

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None or (isinstance(bound, int) and bound >= 2**62):
            return default
        bound = sympy.sympify(bound)
        if symbols.decide(bound < 0):
            return bound + size if symbols.decide(bound + size >= 0) else sympy.S.Zero
        return bound if _at_most(symbols, bound, size) else size

    start, end = clamped(args["start"], sympy.S.Zero), clamped(args["end"], size)
    end = end if _at_most(symbols, start, end) else start
    step = sympy.sympify(args["step"])
    symbols.require(step >= 1)
    return [View("slice", (dim, start, Div(end - start + step - 1, step), step))]


def _at_most(symbols: Symbols, a: Size, b: Size) -> bool:
    return (isinstance(a, Div) and a.args[0] == b) or symbols.decide(sympy.Le(a, b))


def _split(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    dim = args["dim"] % len(shape)
    size, count = shape[dim], len(results)
    lengths = [result[dim] for result in results]
    if args.get("chunks") == count and symbols.traced(size) % count == 0:
        symbols.require_equal(Mod(size, count), sympy.S.Zero)
        if count > 1 and size.free_symbols:
            lengths = [Div(size, count)] * count
    else:
        symbols.require_equal(sympy.Add(*lengths), size)
        if "split_sizes" not in args and count > 1:
            symbols.require(lengths[-1] >= 1)
        if "split_size" in args:
            symbols.require(lengths[-1] <= args["split_size"])
        elif "chunks" in args:
            symbols.require(lengths[-1] <= Div(size + args["chunks"] - 1, args["chunks"]))
    starts = [sympy.Add(*lengths[:k]) for k in range(count)]
    return [View("slice", (dim, *part, sympy.S.One)) for part in zip(starts, lengths, strict=True)]


def _unbind(symbols: Symbols, shape: Shape, args: dict, results: list[Shape]) -> list[View | None]:
    dim = args["dim"] % len(shape)
    symbols.require_equal(shape[dim], sympy.Integer(len(results)))
    return [View("select", (dim, sympy.Integer(k))) for k in range(len(results))]


def require_broadcast(symbols: Symbols, shape: Shape, result: Shape) -> None:
    for size, wanted in zip(reversed(shape), reversed(result), strict=False):
        stretched = symbols.traced(size) == 1 and symbols.traced(wanted) != 1
        if size != 1:
            symbols.require_equal(size, sympy.S.One if stretched else wanted)


VIEWS: dict[str, Rule] = {
    **dict.fromkeys(["alias", "lift_fresh", "positive"], _always(None)),
    **dict.fromkeys(["view", "view_as", "_unsafe_view", "unsqueeze", "unflatten"], _reshape),
    **dict.fromkeys(["reshape", "reshape_as", "flatten", "ravel"], _reshape),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to"], _expand),
    **dict.fromkeys(["permute", "transpose", "t"], _permute),
    **dict.fromkeys(["split", "split_with_sizes", "chunk", "unsafe_split"], _split),
    "detach": _always(View("detach", ())),
    "contiguous": _contiguous,
    "diagonal": _diagonal,
    "unfold": _unfold,
    "view.dtype": lambda symbols, shape, args, results: [View("view", (args["dtype"],))],
    "squeeze": _squeeze,
    "select": _select,
    "slice": _slice,
    "unbind": _unbind,
}

MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
"""These return a view or a copy, as the strides allow."""


def shape_after(view: View, shape: Shape) -> Shape:
    if view.kind == "permute":
        return tuple(shape[dim] for dim in view.args[0])
    if view.kind == "select":
        return shape[: view.args[0]] + shape[view.args[0] + 1 :]
    if view.kind == "slice":
        return (*shape[: view.args[0]], view.args[2], *shape[view.args[0] + 1 :])
    return shape if view.kind in ("view", "contiguous", "detach") else view.args[-1]
