"""The geometry of pooling.

PyTorch's own rules for a result's size branch on the example, and some fix its sizes outright.
"""

import re
from dataclasses import dataclass
from typing import Any

import sympy

from tritonize.compat.fake import Op
from tritonize.graph.nodes import leaves
from tritonize.graph.plain import with_shape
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
    x = args["self"]
    if "output_size" in args:
        counts = [
            1 if symbols.decide(sympy.Eq(symbols.of(n), 1)) else n for n in args["output_size"]
        ]
    else:
        kernel, stride, padding = args["kernel_size"], args["stride"], args["padding"]
        moves = slidings(rank, kernel, stride, padding, args.get("dilation", 1), args["ceil_mode"])
        counts = [move.count(size) for move, size in zip(moves, x.shape[-rank:], strict=True)]
    symbols.decide_emptiness([*x.shape[-rank:], *counts])
    return with_shape(symbols, op, args, [*x.shape[:-rank], *counts])
