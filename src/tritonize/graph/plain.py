"""Run an op on plain sizes, where the shape of its result is known without it.

PyTorch still checks the arguments and chooses the layout. But it assumes nothing, and is spared
reasoning about symbols, which takes many seconds for sizes that come out of a convolution.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tritonize.compat.fake import SYMBOLIC, Op, keyword_names
from tritonize.graph.nodes import map_leaves
from tritonize.graph.symbols import Symbols


def on_plain_sizes(symbols: Symbols, op: Op, args: dict[str, Any]) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            sizes, strides = map_leaves([item.shape, item.stride()], plain)
            return symbols.world.tensor(sizes, strides, item.dtype, item.device)
        return symbols.traced(symbols.of(item)) if isinstance(item, SYMBOLIC) else item

    given, keywords = map_leaves(args, plain), keyword_names(op)
    named = {name: given.pop(name) for name in keywords}
    return op(*given.values(), **named)


def with_shape(symbols: Symbols, op: Op, args: dict[str, Any], shape: Sequence[Any]) -> Any:
    """What the op returns, each tensor having `shape`."""

    def result(example: torch.Tensor) -> torch.Tensor:
        strides, stride = [1] * len(shape), 1
        for dim in reversed(example.dim_order()):
            strides[dim], stride = stride, stride * shape[dim]
        return symbols.world.tensor(shape, strides, example.dtype, example.device)

    return map_leaves(on_plain_sizes(symbols, op, args), result)
