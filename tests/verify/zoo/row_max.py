"""Two results, one of them the index of the first maximum."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x.max(dim=1)


def get_inputs():
    return [torch.rand(1024, 1000)]


@triton.jit
def row_max(x_ptr, top_ptr, index_ptr, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x_ptr += row * row_stride
    x = tl.load(x_ptr + col * col_stride, mask=col < cols, other=-float("inf"))
    first_nan = tl.min(tl.where(x != x, col, cols))
    first_top = tl.min(tl.where(x == tl.max(x), col, cols))
    index = tl.where(first_nan < cols, first_nan, first_top)
    tl.store(top_ptr + row, tl.load(x_ptr + index * col_stride))
    tl.store(index_ptr + row, index)


def candidate(x):
    rows, cols = x.shape
    assert cols <= 8192, "a row must fit in registers"
    top, index = x.new_empty(rows), x.new_empty(rows, dtype=torch.int64)
    row_max[(rows,)](x, top, index, cols, *x.stride(), BLOCK=triton.next_power_of_2(cols))
    return top, index
