# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""FlashAttention's backward pass for Hopper, in Gluon, after FlashAttention-3.

A program has 128 keys, and one warp loads the queries that see them. Two warp groups take 64 keys
each, and keep their dk and dv in registers. They show each other the scores' gradients in shared
memory, so that each can sum one half of dq over all 128 keys: that halves the atomic additions.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonView

from tritonize.compat.gluon_tma import async_add
from tritonize.ops.kernels.attention_device import (
    ATTENTION_LOG2E,
    attention_blocks,
    attention_place,
    attention_span,
)
from tritonize.ops.kernels.attention_hopper import (
    hopper_barriers,
    hopper_fill,
    hopper_release,
    hopper_ring,
    hopper_take,
)


@gluon.jit
def hopper_keys(sizes, ROWS: gl.constexpr):
    """Where a program's keys are, and the blocks of queries that see them."""
    sequences, heads, _, queries, keys, low, high, _ = sizes
    sequence, turn = attention_place(gl.program_id(0), sequences, gl.cdiv(keys, 128))
    left = turn * 128
    first, first_whole, end_whole, end = attention_blocks(
        attention_span(0, left, keys, queries, low, high, False),
        attention_span(0, left + 127, keys, queries, low, high, False),
        ROWS,
    )
    end_whole = gl.where(left + 128 > keys, first_whole, end_whole)
    return sequence // heads, sequence % heads, left, (first, first_whole, end_whole, end)


@gluon.jit
def hopper_load_queries(descriptors, rings, rest, sizes):
    q_desc, k_desc, v_desc, grad_desc, log_sums_desc, means_desc = descriptors
    qs, full, free = rings[0]
    ks, vs = rings[1], rings[2]
    grads, log_sums, means = rest
    ROWS: gl.constexpr = qs.shape[3]
    BYTES: gl.constexpr = 2 * (q_desc.block_type.nbytes + means_desc.block_type.nbytes)
    batch, head, left, blocks = hopper_keys(sizes, ROWS)
    for g in gl.static_range(2):
        hopper_fill(k_desc, [batch, head, left + 64 * g, 0], ks, g)
        hopper_fill(v_desc, [batch, head, left + 64 * g, 0], vs, g)
    count, heads, group = 0, sizes[1], sizes[2]
    for asker in range(head * group, (head + 1) * group):
        for top in range(blocks[0] * ROWS, blocks[3] * ROWS, ROWS):
            slot = count % qs.shape[0]
            where, row = [batch, asker, top, 0], [batch * heads * group + asker, top]
            mbarrier.wait(free.index(slot), count // qs.shape[0] & 1 ^ 1)
            arrived = full.index(slot)
            mbarrier.expect(arrived, BYTES)
            tma.async_copy_global_to_shared(q_desc, where, arrived, qs.index(slot))
            tma.async_copy_global_to_shared(grad_desc, where, arrived, grads.index(slot))
            tma.async_copy_global_to_shared(log_sums_desc, row, arrived, log_sums.index(slot))
            tma.async_copy_global_to_shared(means_desc, row, arrived, means.index(slot))
            count += 1


@gluon.jit
def hopper_weights(scores, log_sums, key, top, sizes, MASKED: gl.constexpr):
    """The softmax's weights again, for 64 keys from `key` and the queries from `top`."""
    _, _, _, queries, keys, low, high, scale = sizes
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    log_sums = log_sums.reshape([scores.shape[1]]).load(BY_QUERY)
    weights = gl.exp2(scores * (scale * ATTENTION_LOG2E) - log_sums[None, :])
    if MASKED:
        key += gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))
        start, stop = attention_span(0, key, keys, queries, low, high, False)
        start, stop = start - top, gl.where(key < keys, stop - top, 0)
        # Only two bits of `row` differ by thread. The rest then need no registers.
        row = gl.arange(0, scores.shape[1], BY_QUERY)[None, :]
        start, stop = start[:, None] - (row & 6), stop[:, None] - (row & 6)
        weights = gl.where((row & -7 >= start) & (row & -7 < stop), weights, 0.0)
    return weights


@gluon.jit
def hopper_add_to_dq(dq, changes, k, G: gl.constexpr, FIRST: gl.constexpr):
    """Group G's 64 by 64 of `k.T @ changes`. Transposed so, it is stored with no bank conflict."""
    if k.shape[1] == 64:
        a, b = k, changes.slice(64 * G, 64, 1)
    else:
        a, b = k.slice(64 * G, 64, 1), changes
    return warpgroup_mma(a.permute([1, 0]), b, dq, use_acc=not FIRST, is_async=True)


@gluon.jit
def hopper_step(dk, dv, where, count, shared, sizes, G: gl.constexpr, MASKED: gl.constexpr):
    """Five products, for one block of queries."""
    rings, rest, shown, both_shown, dq_desc, dqs = shared
    qs, ks, vs = rings
    grads, log_sums, means = rest
    batch, asker, top, left = where
    ROWS: gl.constexpr = grads.shape[3]
    DIM: gl.constexpr = grads.shape[4]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    DQ: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    q, slot = hopper_take(qs, count), count % grads.shape[0]
    grad, blank = grads.index(slot).reshape([ROWS, DIM]), gl.zeros([64, ROWS], gl.float32, SCORES)
    # This is G. A compiler that knew it would keep every address in a register, and spill.
    g = G + (count >> 31)
    k, v = ks[0].index(g).reshape([64, DIM]), vs[0].index(g).reshape([64, DIM])

    scores = warpgroup_mma(k, q.permute([1, 0]), blank, use_acc=False, is_async=True)
    changes = warpgroup_mma(v, grad.permute([1, 0]), blank, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(1, [scores])
    weights = hopper_weights(scores, log_sums.index(slot), left + 64 * G, top, sizes, MASKED)
    mean = means.index(slot).reshape([ROWS]).load(gl.SliceLayout(0, SCORES))
    changes, weights = warpgroup_mma_wait(0, [changes, weights])
    changes = (weights * (changes - mean[None, :])).to(q.dtype)
    weights = gl.convert_layout(weights.to(q.dtype), OPERAND)
    dv = warpgroup_mma(weights, grad, dv, is_async=True)

    # Two slots are enough: a group shows the next only after it has used the last.
    own, others = shown.index(count % 2 * 2 + G), shown.index(count % 2 * 2 + 1 - G)
    own.store(changes)
    fence_async_shared()
    tma.store_wait(0)  # for the last dq to leave its buffer
    mbarrier.arrive(both_shown.index(0))
    changes = gl.convert_layout(changes, OPERAND)
    dq = hopper_add_to_dq(gl.zeros([64, 64], gl.float32, DQ), own, k, G, True)
    mbarrier.wait(both_shown.index(0), count & 1)
    dq = hopper_add_to_dq(dq, others, ks[0].index(1 - g).reshape([64, DIM]), G, False)
    dk = warpgroup_mma(changes, q, dk, is_async=True)

    dq, dv, weights = warpgroup_mma_wait(1, [dq, dv, weights])
    dqs.index(G).reshape([64, 64]).store(dq.permute(1, 0) * sizes[7])
    fence_async_shared()
    row, column = (top + 64 * G, 0) if DIM == 64 else (top, 64 * G)
    async_add(dq_desc, [batch, asker, row, column], dqs.index(G))
    dk, changes = warpgroup_mma_wait(0, [dk, changes])
    hopper_release(qs, count)
    return dk, dv


@gluon.jit
def hopper_differentiate(dk_desc, dv_desc, shared, sizes, G: gl.constexpr):
    qs, ks, vs = shared[0]
    ROWS: gl.constexpr = qs[0].shape[3]
    DIM: gl.constexpr = qs[0].shape[4]
    OWN: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    batch, head, left, blocks = hopper_keys(sizes, ROWS)
    hopper_take(ks, 0)
    hopper_take(ks, 1)
    hopper_take(vs, G)
    dk, dv = gl.zeros([64, DIM], gl.float32, OWN), gl.zeros([64, DIM], gl.float32, OWN)
    count, group, scale = 0, sizes[2], sizes[7]
    for asker in range(head * group, (head + 1) * group):
        # The middle part has a loop of its own, since a branch around the mask would spill.
        for part in gl.static_range(3):
            for block in range(blocks[part], blocks[part + 1]):
                where = batch, asker, block * ROWS, left
                dk, dv = hopper_step(dk, dv, where, count, shared, sizes, G, part != 1)
                count += 1
    hopper_write(dv_desc, [batch, head, left + 64 * G, 0], dv, vs[0].index(G))
    hopper_write(dk_desc, [batch, head, left + 64 * G, 0], dk * scale, vs[0].index(G))


@gluon.jit
def hopper_write(descriptor, where, tile, buffer):
    buffer.reshape([64, buffer.shape[3]]).store(tile.to(buffer.dtype))
    fence_async_shared()
    tma.async_copy_shared_to_global(descriptor, where, buffer)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["sequences", "heads", "group", "queries", "keys", "low", "high"])
def hopper_backward(
    q_desc,
    k_desc,
    v_desc,
    grad_desc,
    dq_desc,
    dk_desc,
    dv_desc,
    log_sums_desc,
    means_desc,
    sequences,
    heads,
    group,
    queries,
    keys,
    low,
    high,
    scale,
):
    """Everything is transposed: `heads` and the spans are those of the keys."""
    ROWS: gl.constexpr = q_desc.block_shape[2]
    DIM: gl.constexpr = q_desc.block_shape[3]
    STAGES: gl.constexpr = 3 if DIM == 128 else 2  # as many as fit
    rings = hopper_ring(q_desc, STAGES, 2), hopper_ring(k_desc, 2, 1), hopper_ring(v_desc, 2, 1)
    rest = (
        gl.allocate_shared_memory(q_desc.dtype, [STAGES, 1, 1, ROWS, DIM], q_desc.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 1, ROWS], means_desc.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 1, ROWS], means_desc.layout),
    )
    shown = gl.allocate_shared_memory(q_desc.dtype, [4, 64, ROWS], gl.NVMMASharedLayout(128, 16, 2))
    dqs = gl.allocate_shared_memory(gl.float32, [2, 1, 1, 64, 64], dq_desc.layout)
    shared = rings, rest, shown, hopper_barriers(1, 2), dq_desc, dqs
    descriptors = q_desc, k_desc, v_desc, grad_desc, log_sums_desc, means_desc
    sizes = sequences, heads, group, queries, keys, low, high, scale
    gl.warp_specialize(
        [
            (hopper_differentiate, (dk_desc, dv_desc, shared, sizes, 0)),
            (hopper_differentiate, (dk_desc, dv_desc, shared, sizes, 1)),
            (hopper_load_queries, (descriptors, rings, rest, sizes)),
        ],
        [4, 1],
        [240, 24],
    )


def hopper_launch_backward(
    views: list[tuple[torch.Tensor, list[int]]], sizes: tuple, dim: int
) -> None:
    """`views` with their strides, and `sizes`, are in the order of `attention_backward`'s."""
    rows = 64 * 128 // dim
    queries, keys = [1, 1, rows, dim], [1, 1, 64, dim]
    blocks = [queries, keys, keys, queries, [1, 1, 64, 64], keys, keys, [1, rows], [1, rows]]
    descriptors = [
        GluonView(
            x,
            list(x.shape),
            strides,
            block,
            gl.NVMMASharedLayout(128 if x.ndim == 4 else 0, 8 * x.itemsize, x.ndim),
        )
        for (x, strides), block in zip(views, blocks, strict=True)
    ]
    hopper_backward[(sizes[0] * triton.cdiv(sizes[4], 128),)](
        *descriptors, *sizes, num_warps=4, maxnreg=168
    )
