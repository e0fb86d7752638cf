"""What the sizes must obey for the ops that read a tensor at the indices in another."""

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from tritonize.compat.fake import Op
from tritonize.graph.nodes import Node
from tritonize.graph.plain import on_plain_sizes
from tritonize.graph.symbols import Symbols
from tritonize.graph.views import require_broadcast

INDEX_TYPES = (torch.int32, torch.int64)
_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd")
RESIZED = (*_LOSSES, "take_along_dim")
"""On fake tensors these fix sizes that need not be, and a loss is reduced even when asked not."""


def resized(symbols: Symbols, op: Op, name: str, args: dict[str, Any]) -> torch.Tensor:
    """What one of RESIZED returns. PyTorch checks the arguments and chooses the type."""
    if name in _LOSSES and (target := args["target"]).dtype == torch.uint8:
        # Real tensors may hold such classes, but fake ones go through `gather`.
        wide = symbols.world.tensor(target.shape, target.stride(), torch.int64, target.device)
        args = args | {"target": wide}
    example = on_plain_sizes(symbols, op, args)
    shape, dim = list(args["self"].shape), args.get("dim")
    if name in _LOSSES:
        shape = [] if args["reduction"] or len(shape) == 1 else shape[:1] + shape[2:]
    elif dim is None:
        shape = [math.prod(args["indices"].shape)]
    else:
        for k, size in enumerate(args["indices"].shape):
            if k == dim % len(shape) or symbols.traced(symbols.of(shape[k])) == 1:
                shape[k] = size
    strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    return symbols.world.tensor(shape, strides, example.dtype, example.device)


def first_indexed(indices: list) -> int:
    """Where the dimensions of the index tensors stand in `x[indices]`: first, if they are apart."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    return dims[0] if dims[-1] - dims[0] < len(dims) else 0


def _gather(symbols: Symbols, node: Node) -> None:
    shape, wanted = node.args["self"].shape, node.args["index"].shape
    if len(shape) == len(wanted):
        for dim, size in enumerate(shape):
            if dim != node.args["dim"] % len(shape):
                symbols.require(wanted[dim] <= size)


def _take_along(symbols: Symbols, node: Node) -> None:
    if (dim := node.args["dim"]) is not None:
        result = node.results[0].shape
        source = list(node.args["self"].shape)
        source[dim] = result[dim]
        require_broadcast(symbols, tuple(source), result)
        require_broadcast(symbols, node.args["indices"].shape, result)


def _index(symbols: Symbols, node: Node) -> None:
    given = [index for index in node.args["indices"] if index is not None]
    if given and all(index.dtype in INDEX_TYPES for index in given):
        start, rank = first_indexed(node.args["indices"]), max(len(x.shape) for x in given)
        for index in given:
            require_broadcast(symbols, index.shape, node.results[0].shape[start : start + rank])


def _classes(symbols: Symbols, node: Node) -> None:
    shape, target, weight = list(node.args["self"].shape), node.args["target"], node.args["weight"]
    dim = min(len(shape) - 1, 1)
    if weight is not None:
        symbols.require_equal(sympy.Mul(*weight.shape), shape[dim])
    if not target.dtype.is_floating_point:
        del shape[dim]
    for size, wanted in zip(target.shape, shape or [sympy.S.One], strict=False):
        symbols.require_equal(size, wanted)


RULES: dict[str, Callable[[Symbols, Node], None]] = {
    **dict.fromkeys(["embedding", "index_select", "take"], lambda symbols, node: None),
    **dict.fromkeys(_LOSSES, _classes),
    "gather": _gather,
    "take_along_dim": _take_along,
    "index": _index,
}
