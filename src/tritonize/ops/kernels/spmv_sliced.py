# mypy: allow-untyped-defs
"""A sparse matrix times a vector, from a form that moves fewer bytes than CSR.

The rows are cut into slices of 128 lanes, a power of two of which share a row. A slice is stored in
the order in which its lanes read it, padded to its longest row. A column is an 8-bit or 16-bit step
from its lane's last one; the lowest step marks padding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonize.runtime.launcher import launch
from tritonize.runtime.plans import Config

SLICED_LANES = tl.constexpr(128)
SLICED_DEPTH = tl.constexpr(4)  # the entries that a lane loads at once
SLICED_LANES_WANTED = 1 << 18


class Sliced(NamedTuple):
    values: torch.Tensor
    steps: torch.Tensor
    firsts: torch.Tensor
    """The first column of each lane."""
    starts: torch.Tensor
    """Where each slice starts, counted in loads."""
    rows: int
    width: int
    """The lanes that share a row."""


@triton.jit(do_not_specialize=["rows"])
def spmv_slices(
    values_ptr,
    steps_ptr,
    firsts_ptr,
    starts_ptr,
    x_ptr,
    y_ptr,
    rows,
    WIDTH: tl.constexpr,
):
    """One program a slice."""
    PADDING: tl.constexpr = -(1 << steps_ptr.dtype.element_ty.primitive_bitwidth - 1)
    ROWS: tl.constexpr = SLICED_LANES // WIDTH
    pid, lane = tl.program_id(0).to(tl.int64), tl.arange(0, SLICED_LANES)
    place = lane[:, None] * SLICED_DEPTH + tl.arange(0, SLICED_DEPTH)[None, :]
    column = tl.load(firsts_ptr + pid * SLICED_LANES + lane)
    sums = tl.zeros(place.shape, y_ptr.dtype.element_ty)
    # Not unrolled: more loads in flight would push x out of L1.
    for load in range(tl.load(starts_ptr + pid), tl.load(starts_ptr + pid + 1)):
        at = load * place.numel + place
        steps = tl.load(steps_ptr + at, eviction_policy="evict_first").to(tl.int32)
        values = tl.load(values_ptr + at, eviction_policy="evict_first")
        sums += values * tl.load(x_ptr + column[:, None] + steps.cumsum(1), steps != PADDING, 0)
        column += tl.sum(steps, 1)
    row = pid * ROWS + tl.arange(0, ROWS)
    tl.store(y_ptr + row, tl.sum(tl.sum(sums, 1).reshape(ROWS, WIDTH), 1), mask=row < rows)


def plan_spmv_slices(width: int, rows: int, lanes: int, **tuned: int) -> tuple[int, Config]:
    config = {"num_warps": 2 if torch.version.hip else 4} | tuned
    return triton.cdiv(rows * lanes, SLICED_LANES.value), config


def sliced(starts: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> Sliced | None:
    """None for a matrix that would gain nothing: its rows are too uneven, or its steps too long."""
    rows, entries = len(starts) - 1, len(values)
    lanes, depth = SLICED_LANES.value, SLICED_DEPTH.value
    if not entries or int(columns.max()) >= 2**31:
        return None
    width = 1
    while width < lanes and rows * width < SLICED_LANES_WANTED and entries > 8 * rows * width:
        width *= 2
    starts, a_slice = starts.long(), lanes // width
    lengths = torch.nn.functional.pad(starts.diff(), (0, -rows % a_slice))
    loads = (lengths.view(-1, a_slice).amax(1) + width * depth - 1) // (width * depth)
    ends = loads.cumsum(0)
    size = int(ends[-1]) * lanes * depth
    if size > 1.25 * entries + lanes * depth or int(loads.max()) > max(32, int(ends[-1]) // 2048):
        return None

    row = torch.repeat_interleave(lengths, output_size=entries)
    rank = torch.arange(entries, device=row.device) - starts[row]
    lane, turn = row * width + rank % width, rank // width
    steps = torch.where(turn > 0, columns - columns.roll(width), 0)
    longest = int(steps.abs().max())
    if longest >= 2**15:
        return None
    kind = torch.int8 if longest < 2**7 else torch.int16
    at = (
        ((ends - loads)[lane // lanes] + turn // depth) * lanes + lane % lanes
    ) * depth + turn % depth
    firsts = torch.zeros(len(loads) * lanes, dtype=torch.int32, device=row.device)
    firsts[lane[turn == 0]] = columns[turn == 0].int()
    padding = torch.full((size,), torch.iinfo(kind).min, dtype=kind, device=row.device)
    return Sliced(
        values.new_zeros(size).index_put_((at,), values),
        padding.index_put_((at,), steps.to(kind)),
        firsts,
        torch.nn.functional.pad(ends, (1, 0)),
        rows,
        width,
    )


def spmv_sliced(matrix: Sliced, x: torch.Tensor) -> torch.Tensor:
    y = x.new_empty(matrix.rows)
    tensors, dtypes = (*matrix[:4], x.contiguous(), y), (x.dtype, matrix.steps.dtype)
    launch(spmv_slices, plan_spmv_slices, tensors, (matrix.rows, matrix.width), (), (), dtypes)
    return y
