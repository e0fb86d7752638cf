"""A bf16 softmax that keeps a row in registers, and refuses longer ones."""

import torch
import triton
import triton.language as tl


def reference(x):
    weights = (x - x.max(dim=1, keepdim=True)[0]).exp()
    return weights / weights.sum(dim=1, keepdim=True)


def get_inputs():
    return [torch.randn(4096, 2048, dtype=torch.bfloat16)]


@triton.jit
def softmax(x_ptr, out_ptr, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    pointers = x_ptr + row * row_stride + col * col_stride
    x = tl.load(pointers, mask=col < cols, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + row * cols + col, weights / tl.sum(weights), mask=col < cols)


def candidate(x):
    rows, cols = x.shape
    if cols > 8192:
        raise ValueError(f"x has rows of {cols}, and at most 8192 fit in registers")
    out = x.new_empty(x.shape)
    softmax[(rows,)](x, out, cols, *x.stride(), BLOCK=triton.next_power_of_2(cols))
    return out
