"""bf16, computed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl


def reference(x):
    return torch.nn.functional.gelu(x)


def get_inputs():
    return [torch.randn(1 << 22, dtype=torch.bfloat16)]


@triton.jit
def gelu(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * stride, mask=i < n).to(tl.float32)
    share = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(out_ptr + i, x * share, mask=i < n)


def candidate(x):
    out = x.new_empty(x.shape)
    gelu[(triton.cdiv(len(x), 2048),)](x, out, len(x), x.stride(0), BLOCK=2048)
    return out
