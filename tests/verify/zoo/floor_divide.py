"""Integers. PyTorch rounds a quotient down, and Triton towards zero."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x // 7


def get_inputs():
    return [torch.randint(0, 1000, (1 << 20,), dtype=torch.int32)]


@triton.jit
def floor_divide(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * stride, mask=i < n)
    tl.store(out_ptr + i, x // 7 - (x % 7 < 0), mask=i < n)


def candidate(x):
    out = x.new_empty(x.shape)
    floor_divide[(triton.cdiv(len(x), 2048),)](x, out, len(x), x.stride(0), BLOCK=2048)
    return out
