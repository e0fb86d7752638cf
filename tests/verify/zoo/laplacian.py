"""A stencil, which has work to do only from three points on."""

import torch
import triton
import triton.language as tl


def reference(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def get_inputs():
    return [torch.randn(2048, 2048)]


@triton.jit
def laplacian(u_ptr, out_ptr, rows, cols, down, right, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    centre = u_ptr + (row + 1) * down + (col + 1) * right
    across = tl.load(centre - right, inside) + tl.load(centre + right, inside)
    along = tl.load(centre - down, inside) + tl.load(centre + down, inside)
    tl.store(out_ptr + row * cols + col, across + along - 4 * tl.load(centre, inside), inside)


def candidate(u):
    rows, cols = (max(size - 2, 0) for size in u.shape)
    out = u.new_empty(rows, cols)
    grid = (triton.cdiv(rows, 16), triton.cdiv(cols, 128))
    laplacian[grid](u, out, rows, cols, *u.stride(), ROWS=16, COLS=128)
    return out
