# mypy: allow-untyped-defs
"""Attention as a generated file calls it, with the formula's own NaNs."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritonize.ops.kernels.attention import attention_launch, attention_log_sums
from tritonize.ops.kernels.attention_device import attention_load, attention_pointers


@triton.jit(do_not_specialize=["heads", "group", "queries", "keys"])
def attention_spread_nan(
    x_view,
    out_view,
    heads,
    group,
    queries,
    keys,
    TO_ALL: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    """A NaN in x goes down its column of the result, or to all. Without one, nothing is stored."""
    blocks = tl.cdiv(keys, ROWS)
    sequence, left = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    batch, head = sequence // heads, sequence % heads
    x = attention_load(x_view, batch, head // group, left, ROWS, DIM).to(tl.float32)
    spoiled = tl.max(tl.where(tl.abs(x) >= 0, 0, 1), 0)  # Only NaN fails this.
    if tl.max(spoiled, 0) > 0:
        for top in range(0, queries, ROWS):
            pointers, inside = attention_pointers(out_view, batch, head, top, ROWS, DIM)
            if not TO_ALL:
                inside &= spoiled[None, :] > 0
            tl.store(pointers, tl.full([ROWS, DIM], float("nan"), tl.float32), inside)


def attention_whole(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    high: int | None = None,
    adds_mask: bool = False,
    faster: Callable[..., bool] | None = None,
) -> torch.Tensor:
    """`softmax(q @ k.mT * scale) @ v`, contiguous. Query i sees the keys before i + high."""
    result, far = q.new_empty((*q.shape[:-1], v.shape[-1])), 1 << 30
    q, k, v, out = (x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x for x in (q, k, v, result))
    if not (k.shape[:2] == v.shape[:2] and k.shape[0] == q.shape[0]):
        heads = v.shape[1] if k.shape[1] == 1 else k.shape[1]
        k, v = (x.expand(q.shape[0], heads, -1, -1) for x in (k, v))
    numbers = (1 - far, far if high is None else min(high, far), float(scale))
    attention_launch([q, k, v, out], attention_log_sums(q), None, numbers, faster)
    # The kernel skips what is masked. In the formula, 0 * NaN and NaN - inf are still NaN.
    if high is not None and out.numel() and v.numel():
        attention_spoil(v, out, to_all=False)
        if adds_mask:
            attention_spoil(k, out, to_all=True)
    return result


def attention_spoil(x: torch.Tensor, out: torch.Tensor, to_all: bool) -> None:
    (batch, heads, queries, width), (_, own_heads, keys, size) = out.shape, x.shape
    dim = max(triton.next_power_of_2(max(size, width)), 16)
    with torch.cuda.device(x.device.index if x.is_cuda else -1):
        attention_spread_nan[(batch * heads * triton.cdiv(keys, 4096 // dim),)](
            *((y, *y.stride(), *y.shape[2:]) for y in (x, out)),
            *(heads, heads // own_heads, queries, keys),
            TO_ALL=to_all,
            ROWS=4096 // dim,
            DIM=dim,
        )
