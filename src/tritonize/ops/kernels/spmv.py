# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""A CSR matrix times a vector. It must read every entry and its column once.

Programs take equal shares of the entries and rows together, wherever the rows begin. Each walks
its share in blocks, and sums the rows of a block with a segmented scan. A row that goes on into
the next share is mended by a second kernel. No atomics are used, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl

from tritonize.runtime.launcher import launch
from tritonize.runtime.plans import Config, covering

SPMV_MOST_SHARES = 132 * 20  # An H100 runs them at once, if each takes 96 registers.
SPMV_LEAST_SHARE = 1024
SPMV_ROW_COST = 4  # in entries


@triton.jit
def spmv_add_in_row(total, opened, value, opens):
    return tl.where(opens, value, total + value), opened | opens


@triton.jit
def spmv_cut(starts_ptr, rows, work, ROW_COST: tl.constexpr):
    """The rows that are finished, and the entries that are taken, after each amount of `work`."""
    lane = tl.arange(1, 33)[None, :]
    row, reach = tl.zeros_like(work), tl.cast(rows, tl.int64) + 1
    while reach > 1:
        reach = (reach + 31) // 32
        probe = row[:, None] + lane * reach
        start = tl.load(starts_ptr + probe, mask=probe <= rows)
        passed = (probe <= rows) & (start + probe * ROW_COST <= work[:, None])
        row += tl.sum(passed.to(tl.int32), 1) * reach
    end = tl.load(starts_ptr + tl.minimum(row + 1, rows))
    return row, tl.minimum(work - row * ROW_COST, end)


@triton.jit
def spmv_within(columns, length):
    UNSIGNED: tl.constexpr = tl.uint32 if columns.dtype == tl.int32 else tl.uint64
    return columns.to(UNSIGNED, bitcast=True) < tl.cast(length, UNSIGNED)


@triton.jit
def spmv_entries(columns_ptr, values_ptr, at, mask):
    columns = tl.load(columns_ptr + at, mask=mask, eviction_policy="evict_first")
    return columns, tl.load(values_ptr + at, mask=mask, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["shares", "rows", "entries", "x_length", "share"])
def spmv_shares(
    values_ptr,
    starts_ptr,
    columns_ptr,
    x_ptr,
    y_ptr,
    open_rows_ptr,
    open_sums_ptr,
    shares,
    rows,
    entries,
    x_length,
    share,
    ROW_COST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Writes the rows that end in its share, and leaves the sum of one that does not."""
    pid, pair = tl.program_id(0), tl.arange(0, 2)
    cut_rows, cut_entries = spmv_cut(starts_ptr, rows, (pid + pair).to(tl.int64) * share, ROW_COST)
    row, last_row = tl.split(cut_rows)
    # Clamped here and below, so that broken row offsets cannot make it hang or stray.
    entry, last_entry = tl.split(tl.minimum(tl.maximum(cut_entries, 0), entries))
    entry = tl.minimum(entry, last_entry)
    lane, place = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    word, bit = tl.arange(0, BLOCK // 32)[:, None], tl.arange(0, 32)[None, :]
    carry = tl.zeros([], y_ptr.dtype.element_ty)

    while (row < last_row) | (entry < last_entry):
        # A step takes the next ROWS rows, as far as they lie in one aligned block of entries.
        base = tl.multiple_of(entry // 32 * 32, 32)
        first, room = (entry - base).to(tl.int32), tl.minimum(last_entry - base, BLOCK).to(tl.int32)
        ours = row + lane < last_row
        end = tl.load(starts_ptr + row + lane + 1, mask=ours) - base
        begin = tl.load(starts_ptr + row + lane, mask=row + lane <= last_row, other=entries) - base
        finished = ours & ((end <= room) | (base + room == last_entry))
        end = tl.where(finished, tl.minimum(tl.maximum(end, first), room), room).to(tl.int32)
        begin = tl.minimum(tl.maximum(begin, first), room).to(tl.int32)
        stop, count = tl.max(end, 0), tl.sum(finished.to(tl.int32), 0)

        if base + BLOCK <= entries:  # Only a mask that changes at round places allows wide loads.
            wide = place < tl.multiple_of((stop + 15) // 16 * 16, 16)
            columns, values = spmv_entries(columns_ptr + base, values_ptr + base, place, wide)
        else:
            columns, values = spmv_entries(
                columns_ptr + base, values_ptr + base, place, place < stop
            )
        taken = (place >= first) & (place < stop)
        x = tl.load(x_ptr + columns, mask=taken & spmv_within(columns, x_length), other=0)
        products = tl.where(taken, values * x, 0)

        if count < 2:  # In long rows, two plain sums do.
            ahead = place < tl.min(end, 0)
            this, other = tl.sum(tl.where(ahead, products, 0)), tl.sum(tl.where(ahead, 0, products))
            totals = tl.where(lane == 0, this, other)
        else:
            # The places where rows begin, as bits. No two rows with entries share one.
            filled = begin < end
            marks = tl.sum(tl.where(filled & (begin // 32 == word), 1 << (begin % 32), 0), 1)
            opens = (marks[:, None] >> bit & 1).reshape(BLOCK) != 0
            sums = tl.associative_scan((products, opens), 0, spmv_add_in_row)[0]
            totals = tl.where(filled, tl.gather(sums, tl.maximum(end - 1, 0), 0), 0)
        totals += tl.where(lane == 0, carry, 0)
        tl.store(y_ptr + row + lane, totals, mask=finished)
        carry = tl.sum(tl.where(lane == count, totals, 0), 0)
        row += count
        entry = base + stop

    tl.store(open_rows_ptr + pid, last_row)
    tl.store(open_sums_ptr + pid, carry)


@triton.jit(do_not_specialize=["shares", "rows"])
def spmv_mend(
    y_ptr, open_rows_ptr, open_sums_ptr, shares, rows, ALL: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds to each row what the shares before its last one had summed of it."""
    first = tl.program_id(0) * BLOCK
    share, earlier = first + tl.arange(0, BLOCK), tl.arange(0, ALL)
    row = tl.load(open_rows_ptr + share, mask=share < shares, other=rows)
    before = tl.load(open_rows_ptr + share - 1, mask=(share > 0) & (share < shares), other=-1)
    after = tl.load(open_rows_ptr + share + 1, mask=share + 1 < shares, other=rows)
    sums = tl.load(open_sums_ptr + share, mask=share < shares, other=0)
    earlier_rows = tl.load(open_rows_ptr + earlier, mask=earlier < first, other=-1)
    earlier_sums = tl.load(open_sums_ptr + earlier, mask=earlier < first)
    last = (row != after) & (row < rows)
    y = tl.load(y_ptr + row, mask=last)

    brought = tl.sum(tl.where(earlier_rows == tl.load(open_rows_ptr + first), earlier_sums, 0))
    sums += tl.where(share == first, brought, 0)
    sums, _ = tl.associative_scan((sums, row != before), 0, spmv_add_in_row)
    tl.store(y_ptr + row, y + sums, mask=last)


def plan_spmv_shares(
    width: int, shares: int, rows: int, entries: int, **tuned: int
) -> tuple[int, Config]:
    config = {"BLOCK": 2048 // width, "num_warps": 1} | tuned
    expected = config["BLOCK"] * rows // max(entries, 1)
    config.setdefault("ROWS", max(covering(expected + expected // 2, 256), 32))
    if config["ROWS"] <= 128 and not torch.version.hip:  # More rows would spill.
        config["maxnreg"] = 96
    return shares, config


def plan_spmv_mend(width: int, shares: int, **tuned: int) -> tuple[int, Config]:
    everything = max(triton.next_power_of_2(shares), 128)
    return triton.cdiv(shares, 128), {"ALL": everything, "BLOCK": 128, "num_warps": 4}


def spmv_run(
    starts: torch.Tensor,
    columns: torch.Tensor,
    values: torch.Tensor,
    x: torch.Tensor,
) -> torch.Tensor:
    rows, entries = starts.shape[0] - 1, values.shape[0]
    y = x.new_empty(rows)
    if rows == 0:
        return y
    work = entries + SPMV_ROW_COST * rows
    share = max(-(-work // SPMV_MOST_SHARES), SPMV_LEAST_SHARE)
    shares = -(-work // share)
    open_rows, open_sums = starts.new_empty(shares), x.new_empty(shares)
    inputs = (values.contiguous(), starts.contiguous(), columns.contiguous(), x.contiguous())
    tensors = (*inputs, y, open_rows, open_sums)
    ints = (x.shape[0], share, SPMV_ROW_COST)
    dtypes = (x.dtype, starts.dtype, columns.dtype)
    launch(spmv_shares, plan_spmv_shares, tensors, (shares, rows, entries), ints, (), dtypes)
    if shares > 1:
        launch(spmv_mend, plan_spmv_mend, (y, open_rows, open_sums), (shares,), (rows,), (), dtypes)
    return y


def spmv_csr(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return spmv_run(matrix.crow_indices(), matrix.col_indices(), matrix.values(), x)
