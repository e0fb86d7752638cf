"""fp16, with the epsilon that PyTorch chooses when none is given."""

import torch
import triton
import triton.language as tl


def reference(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight)


def get_inputs():
    return [torch.randn(512, 768, dtype=torch.float16), torch.ones(768, dtype=torch.float16)]


@triton.jit
def rms_norm(x_ptr, weight_ptr, out_ptr, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row * row_stride
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + col * col_stride, mask=col < cols, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / cols + 1.1920929e-07)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + col * col_stride, mask=col < cols).to(tl.float32)
        weight = tl.load(weight_ptr + col, mask=col < cols)
        tl.store(out_ptr + row * cols + col, x * scale * weight, mask=col < cols)


def candidate(x, weight):
    out = x.new_empty(x.shape)
    rms_norm[(len(x),)](x, weight.contiguous(), out, x.shape[1], *x.stride(), BLOCK=4096)
    return out
