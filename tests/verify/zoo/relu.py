"""Autotuned, with a grid that depends on the configuration."""

import torch
import triton
import triton.language as tl


def reference(x):
    return torch.relu(x)


def get_inputs():
    return [torch.rand(1 << 22)]


@triton.autotune([triton.Config({"BLOCK": block}) for block in (512, 1024, 2048)], key=["n"])
@triton.jit
def relu(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * stride, mask=i < n)
    tl.store(out_ptr + i, tl.where(x < 0, 0.0, x), mask=i < n)


def candidate(x):
    out = x.new_empty(x.shape)
    relu[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), x.stride(0))
    return out
