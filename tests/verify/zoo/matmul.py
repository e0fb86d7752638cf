"""fp32 with tl.dot, on a square example whose three sizes are all free."""

import torch
import triton
import triton.language as tl


def reference(a, b):
    return a @ b


def get_inputs():
    return [torch.rand(1024, 1024), torch.rand(1024, 1024)]


@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, STEP):
        i = start + tl.arange(0, STEP)
        a = tl.load(a_ptr + row * k + i[None, :], mask=(row < m) & (i[None, :] < k), other=0.0)
        b = tl.load(b_ptr + i[:, None] * n + col, mask=(i[:, None] < k) & (col < n), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out_ptr + row * n + col, total, mask=(row < m) & (col < n))


def candidate(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = (triton.cdiv(m, 64), triton.cdiv(n, 64))
    matmul[grid](a.contiguous(), b.contiguous(), out, m, n, k, TILE=64, STEP=32)
    return out
