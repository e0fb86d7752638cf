# mypy: allow-untyped-defs
"""What the kernels of matmuls and convolutions call, and their plans.

A plan's defaults fit the shared memory of every target. `slices` counts batches, groups and phases.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritonize.runtime.plans import Config, covering


@triton.jit
def to_tf32(x):
    """Round to nearest. Left to themselves, tensor cores cut towards zero, which is biased."""
    half = tl.where(tl.abs(x) < 3.4e38, 0x1000, 0)
    return ((x.to(tl.int32, bitcast=True) + half) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def dot_tf32x3(a, b_high, b_low):
    """As `input_precision="tf32x3"`: float32 from three TF32 products. But b is split already."""
    a_high = to_tf32(a)
    small = tl.dot(a_high, b_low, tl.dot(a - a_high, b_high))
    # An infinity's low part is NaN, and must not spoil the infinity of the large product.
    return tl.dot(a_high, b_high, tl.where(small == small, small, 0.0))


def product_tiles(slices: int, rows: int, cols: int, config: Config) -> tuple[int, Config]:
    if max(rows, cols) >= 2**31:
        raise ValueError(f"A product takes fewer than 2**31 rows or columns, not {max(rows, cols)}")
    tiles = slices * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["COLS"])
    return tiles, config | {"ALIGN": math.gcd(rows, 4)}


def plan_dot(
    width: int, slices: int, depth: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    across = max(covering(cols, 128), 16)
    config = {"ROWS": 64 if across == 128 or rows <= 64 else 128, "COLS": across, "num_warps": 4}
    config |= {"DEPTH": 16 if depth < 256 else 32, "num_stages": 2 if torch.version.hip else 3}
    return product_tiles(slices, rows, cols, config | tuned)


def plan_triple_dot(
    width: int, slices: int, depth: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    config = {"ROWS": 64 if rows <= 64 else 128, "COLS": 16 if cols <= 16 else 64, "num_warps": 4}
    config |= {"DEPTH": 32, "num_stages": 2 if torch.version.hip else 3}
    return product_tiles(slices, rows, cols, config | tuned)


def plan_stencil(
    width: int, slices: int, depth: int, rows: int, cols: int, **tuned: int
) -> tuple[int, Config]:
    across = covering(cols, 16)
    config = {"ROWS": max(covering(rows, 512), 128), "COLS": across, "num_warps": 4}
    return product_tiles(slices, rows, cols, config | tuned)


def with_side(plan: Callable, name: str, length: int | None = None) -> Callable:
    """`plan`, for a kernel that reduces along a side of its tile and so needs that `length`.

    Without a length, the tile must span all columns.
    """

    def fixed(width: int, *extents: int, **tuned: int) -> tuple[int, Config]:
        side = length or max(triton.next_power_of_2(extents[-1]), 16)
        tiles, config = plan(width, *extents, **tuned | {name: side})
        other = "ROWS" if name == "COLS" else "COLS"
        if other in tuned or side * config[other] <= 8192:
            return tiles, config
        smaller = {other: 8192 // side} | ({"DEPTH": 16} if "DEPTH" in config else {})
        return plan(width, *extents, **smaller | tuned | {name: side})

    fixed.__name__ = plan.__name__
    return fixed


def check_tf32(flags: object, name: str) -> None:
    if getattr(flags, name).fp32_precision != "tf32":
        raise ValueError(f"TF32 must be allowed for {name}, as when this file was generated")
