"""A scan that carries a total from block to block."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x.cumsum(0)


def get_inputs():
    return [torch.rand(1 << 18)]


@triton.jit
def cumsum(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    carry = 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i * stride, mask=i < n, other=0.0)
        tl.store(out_ptr + i, carry + tl.cumsum(x, 0), mask=i < n)
        carry += tl.sum(x)


def candidate(x):
    out = x.new_empty(x.shape)
    cumsum[(1,)](x, out, len(x), x.stride(0), BLOCK=2048)
    return out
