# mypy: allow-untyped-defs
"""FlashAttention, forward and backward. The scores never leave the chip.

Every mask is a span: query i sees the keys from `start(i)` up to `end(i)`, and neither falls as i
rises. Spans are `i + low` and `i + high`, or else come from a table. So a block of queries has some
blocks of keys that need no mask, and around them a few that do.
"""

import triton
import triton.language as tl

ATTENTION_LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def attention_span(table_ptr, at, length, others, low, high, LISTED: tl.constexpr):
    """Which of the `others` each of `at` sees. Past `length`, it is as for the last."""
    at = tl.minimum(at, length - 1)
    if LISTED:
        start, end = tl.load(table_ptr + at), tl.load(table_ptr + length + at)
    else:
        start, end = at + low, at + high
    return tl.minimum(tl.maximum(start, 0), others), tl.minimum(tl.maximum(end, 0), others)


@triton.jit
def attention_blocks(span_of_first, span_of_last, BLOCK: tl.constexpr):
    """The blocks that any of a run sees, and within them those that all of it see whole."""
    first = span_of_first[0] // BLOCK
    end = tl.maximum(tl.cdiv(span_of_last[1], BLOCK), first)
    first_whole = tl.minimum(tl.cdiv(span_of_last[0], BLOCK), end)
    return first, first_whole, tl.maximum(span_of_first[1] // BLOCK, first_whole), end


@triton.jit
def attention_place(index, sequences, blocks):
    """A program's sequence, and its turn in it. Eight go together: their keys share L2."""
    band = index // (8 * blocks)
    together = tl.minimum(sequences - 8 * band, 8)
    return 8 * band + index % (8 * blocks) % together, index % (8 * blocks) // together


@triton.jit
def attention_pointers(view, batch, head, at, ROWS: tl.constexpr, DIM: tl.constexpr):
    ptr, batch_stride, head_stride, row_stride, col_stride, length, width = view
    row, col = at + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    ptr += batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    pointers = ptr + row.to(tl.int64) * row_stride + col.to(tl.int64) * col_stride
    return pointers, (row < length) & (col < width)


@triton.jit
def attention_load(view, batch, head, at, ROWS: tl.constexpr, DIM: tl.constexpr):
    """A view is a tensor descriptor, or else a pointer, its strides and its last two sizes."""
    if isinstance(view, tl.tensor_descriptor):
        tile = view.load([batch, head, at, 0]).reshape(ROWS, DIM)
    else:
        pointers, inside = attention_pointers(view, batch, head, at, ROWS, DIM)
        tile = tl.load(pointers, inside, 0)
    return tile


@triton.jit
def attention_store(view, batch, head, at, tile, ADD: tl.constexpr = False):
    if not isinstance(view, tl.tensor_descriptor):
        pointers, inside = attention_pointers(view, batch, head, at, *tile.shape)
        if ADD:
            tl.atomic_add(pointers, tile, inside, sem="relaxed")
        else:
            tl.store(pointers, tile, inside)
    elif ADD:
        view.atomic_add([batch, head, at, 0], tile.reshape(1, 1, *tile.shape))
    else:
        view.store([batch, head, at, 0], tile.to(view.dtype).reshape(1, 1, *tile.shape))


@triton.jit
def attention_load_row(view, sequence, at, ROWS: tl.constexpr):
    if isinstance(view, tl.tensor_descriptor):
        values = view.load([sequence, at]).reshape(ROWS)
    else:
        ptr, stride, length = view[0], view[1], view[4]
        at += tl.arange(0, ROWS)
        values = tl.load(ptr + sequence.to(tl.int64) * stride + at, at < length, 0)
    return values


@triton.jit(do_not_specialize=["sequences", "heads", "group", "queries", "keys", "low", "high"])
def attention_forward(
    q_view,
    k_view,
    v_view,
    out_view,
    log_sums_ptr,
    spans_ptr,
    log_sums_stride,
    sequences,
    heads,
    group,
    queries,
    keys,
    low,
    high,
    scale,
    LISTED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
):
    """One program a block of queries. Under a causal mask the longest blocks go first."""
    blocks = tl.cdiv(queries, ROWS)
    sequence, turn = attention_place(tl.program_id(0), sequences, blocks)
    batch, head, top = sequence // heads, sequence % heads, (blocks - 1 - turn) * ROWS
    row, spans_ptr = top + tl.arange(0, ROWS), spans_ptr + batch.to(tl.int64) * 2 * queries
    first, first_whole, end_whole, end = attention_blocks(
        attention_span(spans_ptr, top, queries, keys, low, high, LISTED),
        attention_span(spans_ptr, top + ROWS - 1, queries, keys, low, high, LISTED),
        KEYS,
    )
    whole, scale = end_whole - first_whole, tl.cast(scale, tl.float32) * ATTENTION_LOG2E
    q = attention_load(q_view, batch, head, top, ROWS, DIM)

    peak, total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DIM], tl.float32)
    for masked in tl.static_range(2):
        start, stop = attention_span(spans_ptr, row, queries, keys, low, high, LISTED)
        for block in range(first if masked else first_whole, end - whole if masked else end_whole):
            left = (block + whole * (block >= first_whole) if masked else block) * KEYS
            k = attention_load(k_view, batch, head // group, left, KEYS, DIM)
            scores = tl.dot(q, k.T, input_precision=PRECISION)
            if masked:
                key = left + tl.arange(0, KEYS)[None, :]
                seen = (key >= start[:, None]) & (key < stop[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
            v = attention_load(v_view, batch, head // group, left, KEYS, DIM)
            out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision=PRECISION)

    # A query that sees no key gives zeros.
    log_sums = tl.where(total == 0, float("inf"), peak + tl.log2(total))
    tl.store(log_sums_ptr + sequence.to(tl.int64) * log_sums_stride + row, log_sums, row < queries)
    attention_store(out_view, batch, head, top, out * tl.where(total == 0, 0, 1 / total)[:, None])


@triton.jit(do_not_specialize=["heads", "queries"])
def attention_prepare(
    out_view,
    grad_view,
    dq_view,
    means_ptr,
    means_stride,
    heads,
    queries,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    """Each query's mean gradient over its weights, and zeros for the sums of dq."""
    blocks = tl.cdiv(queries, ROWS)
    sequence, top = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    batch, head, row = sequence // heads, sequence % heads, top + tl.arange(0, ROWS)
    out = attention_load(out_view, batch, head, top, ROWS, DIM).to(tl.float32)
    means = tl.sum(out * attention_load(grad_view, batch, head, top, ROWS, DIM), 1)
    tl.store(means_ptr + sequence.to(tl.int64) * means_stride + row, means, row < queries)
    attention_store(dq_view, batch, head, top, tl.zeros([ROWS, DIM], tl.float32))


@triton.jit(do_not_specialize=["sequences", "heads", "queries", "keys", "low", "high"])
def attention_backward(
    q_view,
    k_view,
    v_view,
    grad_view,
    dq_view,
    dk_view,
    dv_view,
    log_sums_view,
    means_view,
    spans_ptr,
    sequences,
    heads,
    group,
    queries,
    keys,
    low,
    high,
    scale,
    LISTED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
):
    """One program a block of keys. It adds its part of dq atomically.

    Everything is transposed: `heads` and the spans are those of the keys.
    """
    sequence, turn = attention_place(tl.program_id(0), sequences, tl.cdiv(keys, KEYS))
    batch, head, left = sequence // heads, sequence % heads, turn * KEYS
    key, spans_ptr = left + tl.arange(0, KEYS), spans_ptr + batch.to(tl.int64) * 2 * keys
    first, first_whole, end_whole, end = attention_blocks(
        attention_span(spans_ptr, left, keys, queries, low, high, LISTED),
        attention_span(spans_ptr, left + KEYS - 1, keys, queries, low, high, LISTED),
        ROWS,
    )
    end_whole = tl.where(left + KEYS > keys, first_whole, end_whole)
    whole, scale = end_whole - first_whole, tl.cast(scale, tl.float32)
    k = attention_load(k_view, batch, head, left, KEYS, DIM)
    v = attention_load(v_view, batch, head, left, KEYS, DIM)

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for member in range(group):
        asker, asking = head * group + member, sequence * group + member
        for masked in tl.static_range(2):
            start, stop = attention_span(spans_ptr, key, keys, queries, low, high, LISTED)
            last = end - whole if masked else end_whole
            for block in range(first if masked else first_whole, last):
                top = (block + whole * (block >= first_whole) if masked else block) * ROWS
                q = attention_load(q_view, batch, asker, top, ROWS, DIM)
                grad = attention_load(grad_view, batch, asker, top, ROWS, DIM)
                log_sums = attention_load_row(log_sums_view, asking, top, ROWS)
                means = attention_load_row(means_view, asking, top, ROWS)
                scores = tl.dot(k, q.T, input_precision=PRECISION)
                if DIM < 128:
                    changes = tl.dot(v, grad.T, input_precision=PRECISION)
                weights = tl.exp2(scores * (scale * ATTENTION_LOG2E) - log_sums[None, :])
                if masked:
                    row = top + tl.arange(0, ROWS)[None, :]
                    seen = (row >= start[:, None]) & (row < stop[:, None]) & (key < keys)[:, None]
                    weights = tl.where(seen, weights, 0)
                dv = tl.dot(weights.to(v.dtype), grad, dv, input_precision=PRECISION)
                if DIM >= 128:  # later, for want of registers
                    changes = tl.dot(v, grad.T, input_precision=PRECISION)
                changes = (weights * (changes - means[None, :])).to(q.dtype)
                dk = tl.dot(changes, q, dk, input_precision=PRECISION)
                dq = tl.dot(changes.T, k, input_precision=PRECISION)
                attention_store(dq_view, batch, asker, top, dq * scale, ADD=True)

    attention_store(dk_view, batch, head, left, dk * scale)
    attention_store(dv_view, batch, head, left, dv)
