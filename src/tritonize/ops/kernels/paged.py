# mypy: allow-untyped-defs
"""Decoding from a paged cache. It must read every key and value once."""

import functools

import torch
import triton
import triton.language as tl

from tritonize.ops.kernels.attention import attention_entry
from tritonize.ops.tuned import load_tuned
from tritonize.runtime.launcher import launch
from tritonize.runtime.plans import Config, covering

PAGED_PROGRAMS = 512  # enough to keep a large GPU's memory busy


@triton.jit(do_not_specialize=["batch", "heads", "splits", "capacity"])
def paged_parts(
    q_ptr,
    k_ptr,
    v_ptr,
    table_ptr,
    lengths_ptr,
    out_ptr,
    log_sums_ptr,
    batch,
    heads,
    splits,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    q_strides,
    k_strides,
    v_strides,
    table_strides,
    capacity,
    pages,
    PAGE: tl.constexpr,
    FAR: tl.constexpr,
    scale,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program a head of the cache and a share of its keys, for ROWS queries that use it."""
    TEAMS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    team, pid = tl.program_id(0) % TEAMS, tl.program_id(0).to(tl.int64) // TEAMS
    head, split, sequence = pid % heads, pid // heads % splits, pid // heads // splits
    length = tl.minimum(tl.load(lengths_ptr + sequence), capacity).to(tl.int32)
    share = tl.cdiv(tl.maximum(length, 0), splits * KEYS) * KEYS
    member, dim = team * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    asker, asks = head * GROUP + member, (member < GROUP) & (dim < DIM)
    q = tl.load(
        q_ptr + sequence * q_strides[0] + asker * q_strides[1] + dim * q_strides[2], asks, 0
    )
    k_ptr += head * k_strides[2] + dim.to(tl.int64) * k_strides[3]
    v_ptr += head * v_strides[2] + dim.to(tl.int64) * v_strides[3]
    table_ptr += sequence * table_strides[0]

    peak, total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
    out, first = tl.zeros([ROWS, WIDE], tl.float32), split.to(tl.int32) * share
    for left in range(first, tl.minimum(first + share, length), KEYS):
        key = left + tl.arange(0, KEYS)
        page = tl.load(table_ptr + key // PAGE * table_strides[1], key < length, -1)[:, None]
        slot, there = (key % PAGE)[:, None], (page >= 0) & (page < pages) & (dim < DIM)
        if FAR:  # Only where it must, since it takes 40 more registers.
            slot = slot.to(tl.int64)
        k = tl.load(k_ptr + page.to(tl.int64) * k_strides[0] + slot * k_strides[1], there, 0)
        v = tl.load(v_ptr + page.to(tl.int64) * v_strides[0] + slot * v_strides[1], there, 0)
        scores = tl.dot(q, k.T, input_precision=PRECISION) * (scale * 1.4426950408889634)
        scores = tl.where(key[None, :] < length, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision=PRECISION)

    part = (sequence * heads * GROUP + asker) * splits + split
    tl.store(out_ptr + part * DIM + dim, out * tl.where(total == 0, 0, 1 / total)[:, None], asks)
    tl.store(log_sums_ptr + part, (peak + tl.log2(total))[:, None], member < GROUP)


@triton.jit(do_not_specialize=["rows", "splits"])
def paged_merge(
    parts_ptr,
    log_sums_ptr,
    out_ptr,
    rows,
    splits,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDE: tl.constexpr,
):
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    dim = tl.arange(0, WIDE)[None, :]
    log_sums = tl.load(log_sums_ptr + row * splits + split, split < splits, -float("inf"))
    parts = tl.load(
        parts_ptr + (row * splits + split) * DIM + dim, (split < splits) & (dim < DIM), 0
    )
    weights = tl.exp2(log_sums - tl.maximum(tl.max(log_sums), -3e38))
    total = tl.sum(weights)
    out = tl.sum(parts * weights, 0, keep_dims=True) * tl.where(total == 0, 0, 1 / total)
    tl.store(out_ptr + row * DIM + dim, out, dim < DIM)


def plan_paged(
    width: int, batch: int, heads: int, splits: int, group: int, dim: int, **tuned: int
) -> tuple[int, dict]:
    wide = max(covering(dim, 256), 16)
    config = {
        "KEYS": min(max(16384 // width // wide, 16), 64),
        "num_warps": 4,
        "num_stages": 2 if torch.version.hip else 3,
    } | tuned
    rows = max(covering(group, 16384 // width // wide // 2), 16)
    precision = "tf32x3" if width == 4 and wide < 256 and not torch.version.hip else "ieee"
    programs = batch * heads * splits * triton.cdiv(group, rows)
    return programs, config | {"ROWS": rows, "WIDE": wide, "PRECISION": precision}


def plan_paged_for(q: torch.Tensor, *sizes: int, **tuned: int) -> tuple[int, dict]:
    """With what was tuned for q's GPU and head size. Only a first launch asks for its plan."""
    load_tuned()
    entry = attention_entry("paged_parts", q, max(covering(q.shape[2], 256), 16))
    return plan_paged(*sizes, **entry | tuned)


def plan_paged_merge(
    width: int, rows: int, splits: int, dim: int, **tuned: int
) -> tuple[int, Config]:
    config = {"SPLITS": covering(splits, 256), "WIDE": covering(dim, 256)}
    return rows, config | {"num_warps": covering(splits * dim // 1024, 8)}


def paged_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    (batch, askers, dim), (pages, page, heads, _) = q.shape, k_cache.shape
    out, capacity = q.new_empty(q.shape), min(table.shape[1] * page, 2**30)
    if not out.numel():
        return out
    splits = max(min(PAGED_PROGRAMS // max(batch * heads, 1), capacity // 256, 128), 1)
    parts = out if splits == 1 else q.new_empty((*q.shape[:2], splits, dim), dtype=torch.float32)
    log_sums = q.new_empty((batch, askers, splits), dtype=torch.float32)
    tensors = (q, k_cache, v_cache, table, lengths.contiguous(), parts, log_sums)
    far = (page - 1) * max(k_cache.stride(1), v_cache.stride(1)) >= 2**31
    ints = (*(x.stride() for x in tensors[:4]), capacity, pages, page, far)
    dtypes = (q.dtype, table.dtype, lengths.dtype)
    launch(
        paged_parts,
        functools.partial(plan_paged_for, q),
        tensors,
        (batch, heads, splits, askers // heads, dim),
        ints,
        (scale,),
        dtypes,
    )
    if splits > 1:
        launch(
            paged_merge,
            plan_paged_merge,
            (parts, log_sums, out),
            (batch * askers, splits, dim),
            (),
            (),
            q.dtype,
        )
    return out
