"""A softmax so wide that every result is below the usual absolute tolerance."""

import torch
import triton
import triton.language as tl


def reference(x):
    return torch.softmax(x, dim=1)


def get_inputs():
    return [torch.rand(16, 393_216)]


@triton.jit
def softmax(x_ptr, out_ptr, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row * row_stride
    top = -float("inf")
    total = 0.0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + col * col_stride, mask=col < cols, other=-float("inf"))
        higher = tl.maximum(top, tl.max(x))
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))
        top = higher
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + col * col_stride, mask=col < cols)
        tl.store(out_ptr + row * cols + col, tl.exp(x - top) / total, mask=col < cols)


def candidate(x):
    out = x.new_empty(x.shape)
    softmax[(len(x),)](x, out, x.shape[1], *x.stride(), BLOCK=4096)
    return out
