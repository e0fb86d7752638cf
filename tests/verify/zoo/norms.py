"""A list in, a dict out; fp64; each sum fully serial over its blocks."""

import torch
import triton
import triton.language as tl


def reference(tensors):
    return {"norms": [tensor.square().sum().sqrt() for tensor in tensors], "count": len(tensors)}


def get_inputs():
    return [[torch.randn(n, dtype=torch.float64) for n in (3000, 500)]]


@triton.jit
def norm(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    total = tl.zeros([], tl.float64)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i * stride, mask=i < n, other=0.0)
        total += tl.sum(x * x)
    tl.store(out_ptr, tl.sqrt(total))


def candidate(tensors):
    norms = [tensor.new_empty(()) for tensor in tensors]
    for tensor, out in zip(tensors, norms, strict=True):
        norm[(1,)](tensor, out, len(tensor), tensor.stride(0), BLOCK=4096)
    return {"norms": norms, "count": len(tensors)}
