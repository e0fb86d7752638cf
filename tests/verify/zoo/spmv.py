"""A sparse CSR argument."""

import torch
import triton
import triton.language as tl


def reference(matrix, x):
    return torch.mv(matrix, x)


def get_inputs():
    band = torch.randn(500, 400).triu(-3).tril(3)
    return [band.to_sparse_csr(), torch.randn(400)]


@triton.jit
def spmv(starts_ptr, cols_ptr, values_ptr, x_ptr, out_ptr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    first, stop = tl.load(starts_ptr + row), tl.load(starts_ptr + row + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(first, stop, BLOCK):
        i = start + tl.arange(0, BLOCK)
        col = tl.load(cols_ptr + i, mask=i < stop, other=0)
        value = tl.load(values_ptr + i, mask=i < stop, other=0.0)
        total += value * tl.load(x_ptr + col, mask=i < stop, other=0.0)
    tl.store(out_ptr + row, tl.sum(total))


def candidate(matrix, x):
    out = x.new_empty(matrix.shape[0])
    parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    spmv[(len(out),)](*parts, x.contiguous(), out, BLOCK=512)
    return out
