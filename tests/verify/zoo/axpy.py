"""Elementwise with a scalar argument; views are copied first."""

import torch
import triton
import triton.language as tl


def reference(x, y, alpha):
    return x + alpha * y


def get_inputs():
    return [torch.rand(1 << 22), torch.rand(1 << 22), 0.5]


@triton.jit
def axpy(x_ptr, y_ptr, out_ptr, alpha, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    x = tl.load(x_ptr + i, mask=inside)
    y = tl.load(y_ptr + i, mask=inside)
    tl.store(out_ptr + i, x + alpha * y, mask=inside)


def candidate(x, y, alpha):
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    axpy[(triton.cdiv(len(x), 1024),)](x, y, out, alpha, len(x), BLOCK=1024)
    return out
