# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""FlashAttention's forward pass for Hopper, in Gluon, after FlashAttention-3.

One warp loads. Two or three warp groups take 64 queries each, and keep the tensor cores busy in two
ways: a group's softmax runs while its product with the last block's values does, and the groups
start their products in turn.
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

from tritonize.ops.kernels.attention_device import ATTENTION_LOG2E, attention_blocks, attention_span
from tritonize.runtime.launcher import LAUNCHES, can_relaunch


@gluon.jit
def hopper_tile(turn, sizes, ROWS: gl.constexpr, KEYS: gl.constexpr):
    """A program's next tile. Under a causal mask, every program must get equal work.

    So the tiles of each `band` of sequences are in order of length, falling in the last band
    and in every second one before it; and they are dealt out forwards and backwards in turn.
    """
    sequences, heads, _, queries, keys, low, high, _, band = sizes
    blocks, programs, own = gl.cdiv(queries, ROWS), gl.num_programs(0), gl.program_id(0)
    index = turn * programs + gl.where(turn % 2 == 0, own, programs - 1 - own)
    before, within = index // (band * blocks) * band, index % (band * blocks)
    together = gl.maximum(gl.minimum(sequences - before, band), 1)
    sequence, block = before + within % together, within // together
    falling = (sequences - 1 - before) // band % 2 == 0
    # Groups that have no queries idle in the first tile, which sees the fewest keys.
    top = gl.where(falling, blocks - 1 - block, block) * ROWS - (blocks * ROWS - queries) // 64 * 64
    first, first_whole, end_whole, end = attention_blocks(
        attention_span(0, gl.maximum(top, 0), queries, keys, low, high, False),
        attention_span(0, top + ROWS - 1, queries, keys, low, high, False),
        KEYS,
    )
    blocks_seen = first, first_whole, end_whole, gl.maximum(end, first + 1)
    return index < sequences * blocks, sequence // heads, sequence % heads, top, blocks_seen


@gluon.jit
def hopper_fill(descriptor, where, ring, count):
    buffers, full, free = ring
    slot = count % buffers.shape[0]
    mbarrier.wait(free.index(slot), count // buffers.shape[0] & 1 ^ 1)
    mbarrier.expect(full.index(slot), descriptor.block_type.nbytes)
    tma.async_copy_global_to_shared(descriptor, where, full.index(slot), buffers.index(slot))


@gluon.jit
def hopper_take(ring, count):
    buffers, full, _ = ring
    slot = count % buffers.shape[0]
    mbarrier.wait(full.index(slot), count // buffers.shape[0] & 1)
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def hopper_release(ring, count):
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]))


@gluon.jit
def hopper_load(q_desc, k_desc, v_desc, qs, ks, vs, sizes, rounds):
    GROUPS: gl.constexpr = qs[0].shape[0]
    KEYS: gl.constexpr = k_desc.block_shape[2]
    count, tiles = 0, 0
    for turn in range(rounds):
        exists, batch, head, top, blocks = hopper_tile(turn, sizes, 64 * GROUPS, KEYS)
        if exists:
            for block in range(blocks[3] - blocks[0]):
                where = [batch, head // sizes[2], (blocks[3] - 1 - block) * KEYS, 0]
                hopper_fill(k_desc, where, ks, count)
                if block == 0:
                    for g in gl.static_range(GROUPS):
                        hopper_fill(q_desc, [batch, head, top + 64 * g, 0], qs, tiles * GROUPS + g)
                hopper_fill(v_desc, where, vs, count)
                count += 1
            tiles += 1


@gluon.jit
def hopper_softmax(scores, peak, total, block, blocks, span, scale):
    if (block < blocks[1]) | (block >= blocks[2]):
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only two bits of `key` differ by thread. The rest then need no registers.
        left = block * scores.shape[1] + (key & 6)
        start, stop, key = span[0][:, None] - left, span[1][:, None] - left, key & -7
        scores = gl.where(key < stop, scores, -float("inf"))
        if block < blocks[1]:
            scores = gl.where(key >= start, scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, fade = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, new_peak, total * fade + gl.sum(weights, 1), fade


@gluon.jit
def hopper_attend(results, rings, batons, sizes, rounds, G: gl.constexpr):
    out_desc, outs, log_sums_ptr, log_sums_stride = results
    qs, ks, vs = rings
    GROUPS: gl.constexpr = qs[0].shape[0]
    KEYS: gl.constexpr = ks[0].shape[3]
    DIM: gl.constexpr = vs[0].shape[4]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    _, heads, _, queries, keys, low, high, scale, _ = sizes
    scale *= ATTENTION_LOG2E
    blank, count, tiles = gl.zeros([64, KEYS], gl.float32, SCORES), 0, 0

    for turn in range(rounds):
        exists, batch, head, top, blocks = hopper_tile(turn, sizes, 64 * GROUPS, KEYS)
        if exists:
            row = top + 64 * G + gl.arange(0, 64, BY_ROW)
            span = attention_span(0, row, queries, keys, low, high, False)
            peak, total = (
                gl.full([64], -3e38, gl.float32, BY_ROW),
                gl.zeros([64], gl.float32, BY_ROW),
            )
            out = gl.zeros([64, DIM], gl.float32, OUT)
            q = hopper_take(qs, tiles * GROUPS + G)
            scores = warpgroup_mma(
                q, hopper_take(ks, count).permute([1, 0]), blank, use_acc=False, is_async=True
            )
            scores = warpgroup_mma_wait(0, [scores])
            hopper_release(ks, count)
            scores, peak, total, fade = hopper_softmax(
                scores, peak, total, blocks[3] - 1, blocks, span, scale
            )
            weights = gl.convert_layout(scores.to(out_desc.dtype), WEIGHTS)

            for block in range(blocks[3] - 2, blocks[0] - 1, -1):
                k = hopper_take(ks, count + 1)
                mbarrier.wait(batons.index(G), (count - tiles) & 1 ^ (G == 0))
                pending = warpgroup_mma(q, k.permute([1, 0]), blank, use_acc=False, is_async=True)
                out *= gl.convert_layout(fade, gl.SliceLayout(1, OUT))[:, None]
                product = warpgroup_mma(weights, hopper_take(vs, count), out, is_async=True)
                mbarrier.arrive(batons.index((G + 1) % GROUPS))
                scores = warpgroup_mma_wait(1, [pending])
                hopper_release(ks, count + 1)
                scores, peak, total, fade = hopper_softmax(
                    scores, peak, total, block, blocks, span, scale
                )
                # Waiting again for what is there stops ptxas from moving the next wait above
                # the softmax. Three groups have enough to overlap without, and no registers
                # for it.
                if GROUPS == 2:
                    hopper_take(vs, count)
                out, weights, scores, total = warpgroup_mma_wait(
                    0, [product, weights, scores, total]
                )
                hopper_release(vs, count)
                weights = gl.convert_layout(scores.to(out_desc.dtype), WEIGHTS)
                count += 1

            hopper_release(qs, tiles * GROUPS + G)
            out *= gl.convert_layout(fade, gl.SliceLayout(1, OUT))[:, None]
            product = warpgroup_mma(weights, hopper_take(vs, count), out, is_async=True)
            log_sums = gl.where(total == 0, float("inf"), peak + gl.log2(total))
            before = (batch * heads + head).to(gl.int64) * log_sums_stride
            gl.store(log_sums_ptr + before + row, log_sums, mask=(row >= 0) & (row < queries))
            share = gl.convert_layout(gl.where(total == 0, 0.0, 1 / total), gl.SliceLayout(1, OUT))
            out, weights = warpgroup_mma_wait(0, [product, weights])
            hopper_release(vs, count)
            count += 1
            tiles += 1
            tma.store_wait(0)
            outs.index(G).reshape([64, DIM]).store((out * share[:, None]).to(out_desc.dtype))
            fence_async_shared()
            if top + 64 * G >= 0:
                where = [batch, head, top + 64 * G, 0]
                tma.async_copy_shared_to_global(out_desc, where, outs.index(G))
    tma.store_wait(0)


@gluon.jit
def hopper_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for k in gl.static_range(COUNT):
        mbarrier.init(barriers.index(k), ARRIVALS)
    return barriers


@gluon.jit
def hopper_ring(descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr):
    """Buffers, with barriers that say when each is full and when it is free."""
    shape: gl.constexpr = [SLOTS, 1, 1, descriptor.block_shape[2], descriptor.block_shape[3]]
    buffers = gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)
    return buffers, hopper_barriers(SLOTS, 1), hopper_barriers(SLOTS, READERS)


@gluon.jit(
    do_not_specialize=["sequences", "heads", "group", "queries", "keys", "low", "high", "band"]
)
def hopper_forward(
    q_desc,
    k_desc,
    v_desc,
    out_desc,
    log_sums_ptr,
    log_sums_stride,
    sequences,
    heads,
    group,
    queries,
    keys,
    low,
    high,
    scale,
    band,
    GROUPS: gl.constexpr,
):
    """A program stays on each multiprocessor, so a tile loads while the last one ends."""
    qs, ks, vs = (
        hopper_ring(q_desc, GROUPS, 1),
        hopper_ring(k_desc, 2, GROUPS),
        hopper_ring(v_desc, 2, GROUPS),
    )
    outs = gl.allocate_shared_memory(
        out_desc.dtype, [GROUPS, 1, 1, 64, out_desc.block_shape[3]], out_desc.layout
    )
    results, rings = (out_desc, outs, log_sums_ptr, log_sums_stride), (qs, ks, vs)
    batons = hopper_barriers(GROUPS, 1)
    sizes = sequences, heads, group, queries, keys, low, high, scale, band
    rounds = gl.cdiv(sequences * gl.cdiv(queries, 64 * GROUPS), gl.num_programs(0))
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (hopper_attend, (results, rings, batons, sizes, rounds, 0)),
                (hopper_attend, (results, rings, batons, sizes, rounds, 1)),
                (hopper_load, (q_desc, k_desc, v_desc, qs, ks, vs, sizes, rounds)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (hopper_attend, (results, rings, batons, sizes, rounds, 0)),
                (hopper_attend, (results, rings, batons, sizes, rounds, 1)),
                (hopper_attend, (results, rings, batons, sizes, rounds, 2)),
                (hopper_load, (q_desc, k_desc, v_desc, qs, ks, vs, sizes, rounds)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def hopper_launch(
    views: list[tuple[torch.Tensor, list[int]]], log_sums: torch.Tensor, sizes: tuple, dim: int
) -> None:
    """`views` are q, k, v and the result with strides; `sizes` as `attention_forward`'s."""
    key = (log_sums.device, views[0][0].dtype, sizes, *((x.shape, x.stride()) for x, _ in views))
    if known := LAUNCHES.get(key):  # Checking and hashing descriptors is most of a launch.
        run, fields, numbers = known
        descriptors = [object.__new__(GluonView) for _ in views]
        for descriptor, own, (x, _) in zip(descriptors, fields, views, strict=True):
            vars(descriptor).update(own, base=x)
        run(*descriptors, log_sums, *numbers)
        return

    sequences, _, _, queries, keys, low, high, _ = sizes
    processors = torch.cuda.get_device_properties(log_sums.device.index).multi_processor_count
    sloped = low <= -queries and high < keys
    # A third group hides more softmax, but wastes more work at the edges of a short sequence.
    groups = 3 if dim == 64 and queries > 1024 else 2
    blocks = triton.cdiv(queries, 64 * groups)
    layout = gl.NVMMASharedLayout(128, 16, 4)
    descriptors = [
        GluonView(x, list(x.shape), strides, [1, 1, rows, dim], layout)
        for (x, strides), rows in zip(views, (64, 128, 128, 64), strict=True)
    ]
    band = triton.cdiv(4 * processors, blocks) if sloped else 1
    grid = (min(sequences * blocks, processors), 1, 1)
    numbers = (log_sums.stride(0), *sizes, band, groups)
    compiled = hopper_forward[grid](
        *descriptors, log_sums, *numbers, num_warps=4, maxnreg=168 if groups == 2 else 128
    )
    if can_relaunch(compiled):
        if len(LAUNCHES) >= 4096:
            LAUNCHES.clear()
        fields = [vars(descriptor) | {"base": None} for descriptor in descriptors]
        LAUNCHES[key] = compiled[grid], fields, numbers
