"""Tiled in two dimensions, on a square example."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x.t().contiguous()


def get_inputs():
    return [torch.randn(2048, 2048)]


@triton.jit
def transpose(x_ptr, out_ptr, rows, cols, row_stride, col_stride, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (col < cols)
    x = tl.load(x_ptr + row * row_stride + col * col_stride, mask=inside)
    tl.store(out_ptr + col * rows + row, x, mask=inside)


def candidate(x):
    rows, cols = x.shape
    out = x.new_empty(cols, rows)
    grid = (triton.cdiv(rows, 64), triton.cdiv(cols, 64))
    transpose[grid](x, out, rows, cols, *x.stride(), TILE=64)
    return out
