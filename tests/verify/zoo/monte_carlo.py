"""One random number out, and no tensor in: the size is an integer argument."""

import torch
import triton
import triton.language as tl


def reference(n):
    x, y = torch.rand(n), torch.rand(n)
    return (x * x + y * y <= 1).sum()


def get_inputs():
    return [10**7]


@triton.jit(do_not_specialize=["seed"])
def count_inside(out_ptr, n, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y, _, _ = tl.rand4x(seed, i)
    hit = (x * x + y * y <= 1) & (i < n)
    tl.atomic_add(out_ptr, tl.sum(hit.to(tl.int64)))


def candidate(n):
    seed = int(torch.randint(2**31, (), device="cpu"))
    out = torch.zeros((), dtype=torch.int64, device="cuda")
    count_inside[(triton.cdiv(n, 8192),)](out, n, seed, BLOCK=8192)
    return out
