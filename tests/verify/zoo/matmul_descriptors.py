"""fp16 with tensor descriptors, which need rows that are aligned to 16 bytes."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def reference(a, b):
    return a @ b


def get_inputs():
    return [torch.randn(512, 1024).half(), torch.randn(1024, 768).half()]


@triton.jit
def matmul(a, b, out, k, TILE: tl.constexpr):
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, TILE):
        total += tl.dot(a.load([row, start]), b.load([start, col]))
    out.store([row, col], total.to(tl.float16))


def candidate(a, b):
    (m, k), n = a.shape, b.shape[1]
    if k % 8 or n % 8 or not m * n * k:
        raise ValueError("rows must be multiples of 16 bytes, and nothing may be empty")
    a, b = (x.clone(memory_format=torch.contiguous_format) for x in (a, b))
    out = a.new_empty(m, n)
    descriptors = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, out)]
    matmul[triton.cdiv(m, 64), triton.cdiv(n, 64)](*descriptors, k, TILE=64)
    return out
