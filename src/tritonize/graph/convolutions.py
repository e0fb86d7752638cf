"""The geometry of convolutions.

PyTorch's own rule for a result's size also chooses a back end, and assumes much of the sizes on
the way.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
import torch

from tritonize.compat.fake import Op
from tritonize.graph.nodes import Node, leaves
from tritonize.graph.plain import with_shape
from tritonize.graph.sizes import Mod, Size

if TYPE_CHECKING:
    from tritonize.graph.recorder import Recorder

CONVOLUTIONS = (
    *(f"conv{rank}d{overload}" for rank in "123" for overload in ("", ".padding")),
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input", "convolution"),
)
PRODUCT_TYPES = {torch.float16, torch.bfloat16, torch.float32}
_SETTINGS = ("stride", "padding", "dilation", "output_padding")


@dataclass(frozen=True)
class Sweep:
    """How a filter moves along one dimension."""

    taps: int
    stride: int
    padding: int
    dilation: int
    output_padding: int
    transposed: bool

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return self.dilation * (self.taps - 1)

    def count(self, size: Any) -> Any:
        """The length of the result."""
        if self.transposed:
            grown = self.reach + self.output_padding - 2 * self.padding
            return (size - 1) * self.stride + grown + 1
        return (size + 2 * self.padding - self.reach - 1 + self.stride) // self.stride


def sweeps(name: str, args: dict[str, Any], fixed: Callable[[Any], int] = int) -> list[Sweep]:
    """One for each spatial dimension; none if there is no batch, or the padding is lopsided."""
    weight, rank = args["weight"], len(args["weight"].shape) - 2
    if rank < 1 or len(args["input"].shape) != rank + 2:
        return []
    given = {key: list(leaves(args.get(key, 0))) for key in _SETTINGS}
    if any(len(items) not in (1, rank) for items in given.values()):
        return []
    is_transposed, found = args.get("transposed", "transpose" in name), []
    for dim in range(rank):
        stride, padding, dilation, extra = (items[dim % len(items)] for items in given.values())
        taps, dilation = fixed(weight.shape[2 + dim]), fixed(dilation)
        if isinstance(padding, str):
            padding, is_lopsided = divmod(dilation * (taps - 1) * (padding == "same"), 2)
            if is_lopsided:
                return []
        found.append(
            Sweep(taps, fixed(stride), fixed(padding), dilation, fixed(extra), is_transposed)
        )
    return found


def sweeps_of(node: Node) -> list[Sweep]:
    """Empty unless `convolved` recorded the node."""
    return node.detail if node.name in CONVOLUTIONS and node.detail else []


def convolved(recorder: "Recorder", op: Op, args: dict[str, Any]) -> torch.Tensor | None:
    """Record a convolution. The filter's size and its moves are fixed, and other sizes free."""
    symbols, name = recorder.symbols, op.__name__.removesuffix(".default")
    x, weight, bias = args["input"], args["weight"], args["bias"]

    def of(number: Any) -> Size:
        return symbols.of(number, is_size=True)

    def fixed(number: Any) -> int:
        symbols.require_equal(of(number), value := sympy.Integer(symbols.traced(of(number))))
        return int(value)

    if x.dtype not in PRODUCT_TYPES or not (moves := sweeps(name, args, fixed)):
        return None
    if min(move.stride for move in moves) < 1:
        raise ValueError("stride must be at least 1")
    is_depthwise = symbols.traced(of(weight.shape[1])) == 1 < symbols.traced(of(args["groups"]))
    groups = args["groups"] if is_depthwise else fixed(args["groups"])
    whole, part = weight.shape[0], weight.shape[1] * groups
    taken, made = (whole, part) if moves[0].transposed else (part, whole)
    counts = [move.count(size) for move, size in zip(moves, x.shape[2:], strict=True)]
    result = with_shape(symbols, op, args, [x.shape[0], made, *counts])

    symbols.require_equal(of(x.shape[1]), of(taken))
    if is_depthwise:
        each = symbols.traced(of(whole)) // symbols.traced(of(groups))
        symbols.require_equal(of(whole), each * of(groups))
    else:
        symbols.require_equal(Mod(of(whole), of(groups)), sympy.S.Zero)
    if bias is not None:
        symbols.require_equal(of(math.prod(bias.shape)), of(made))
    for size in weight.shape[:2]:
        symbols.require(of(size) >= 1)
    for move, size in zip(moves, x.shape[2:], strict=True):
        symbols.require(of(size) >= next(n for n in itertools.count(1) if move.count(n) >= 1))

    recorder.record(name, args, [result], op).detail = moves
    return result
