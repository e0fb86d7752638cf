"""The geometry of pooling.

PyTorch's own rules for a result's size branch on the example, and some fix its sizes outright.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tritonize.compat.fake import Op
from tritonize.graph.nodes import leaves, map_leaves
from tritonize.graph.symbols import Symbols

_POOLING = re.compile(r"(?:_?adaptive_)?(?:max|avg)_pool([123])d(?:_with_indices)?")


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one dimension."""

    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def overhang(self) -> int:
        """In a dimension of size n, no window starts after `n + overhang - padding`."""
        whole = 2 * self.padding - self.dilation * (self.taps - 1) - 1
        # The partial window that ceil_mode adds must start before the padding does.
        return min(whole + self.stride - 1, self.padding - 1) if self.ceil_mode else whole

    def count(self, size: Any) -> Any:
        return (size + self.overhang + self.stride) // self.stride


def slidings(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Sliding]:
    """From an op's arguments, each of which may give one number for all dimensions."""
    settings = [list(leaves(item)) for item in (kernel, stride or kernel, padding, dilation)]
    taps, strides, pads, gaps = (item * (rank // len(item)) for item in settings)
    return [Sliding(taps[k], strides[k], pads[k], gaps[k], ceil_mode) for k in range(rank)]


def pooled_rank(name: str) -> int:
    """How many dimensions the op pools; 0 if it is no pooling."""
    match = _POOLING.fullmatch(name)
    return int(match[1]) if match else 0


def pooled(symbols: Symbols, op: Op, rank: int, args: dict[str, Any]) -> Any:
    """What the op returns, in sizes that hold for every input that it takes."""

    def traced(sizes: Sequence[Any]) -> list[int]:
        return [symbols.traced(symbols.of(size)) for size in sizes]

    x, world = args["self"], symbols.world
    # On plain sizes, PyTorch checks the arguments and chooses the layout, and assumes nothing.
    plain = args | {"self": world.tensor(traced(x.shape), traced(x.stride()), x.dtype, x.device)}
    if "output_size" in args:
        plain["output_size"] = traced(args["output_size"])
    examples = op(*plain.values())

    if "output_size" in args:
        counts = [
            1 if symbols.decide(sympy.Eq(symbols.of(n), 1)) else n for n in args["output_size"]
        ]
    else:
        kernel, stride, padding = args["kernel_size"], args["stride"], args["padding"]
        moves = slidings(rank, kernel, stride, padding, args.get("dilation", 1), args["ceil_mode"])
        counts = [move.count(size) for move, size in zip(moves, x.shape[-rank:], strict=True)]
    for size in (*x.shape[-rank:], *counts):
        symbols.decide(symbols.of(size) >= 1)
    shape = [*x.shape[:-rank], *counts]

    def result(example: torch.Tensor) -> torch.Tensor:
        strides, stride = [1] * len(shape), 1
        for dim in reversed(example.dim_order()):
            strides[dim], stride = stride, stride * shape[dim]
        return world.tensor(shape, strides, example.dtype, example.device)

    return map_leaves(examples, result)
