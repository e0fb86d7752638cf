"""Random, from another stream than the one that PyTorch draws from."""

import torch
import triton
import triton.language as tl


def reference(x):
    return torch.nn.functional.dropout(x, 0.25)


def get_inputs():
    return [torch.randn(1 << 22)]


@triton.jit(do_not_specialize=["seed"])
def dropout(x_ptr, out_ptr, n, stride, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * stride, mask=i < n)
    keep = tl.rand(seed, i) >= 0.25
    tl.store(out_ptr + i, tl.where(keep, x / 0.75, 0.0), mask=i < n)


def candidate(x):
    seed = int(torch.randint(2**31, (), device="cpu"))
    out = x.new_empty(x.shape)
    dropout[(triton.cdiv(len(x), 4096),)](x, out, len(x), x.stride(0), seed, BLOCK=4096)
    return out
