"""Tiles that an H100 holds and a consumer card does not."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(
    a, b, out, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EXACT: tl.constexpr
):
    row = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    col = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        at = start + tl.arange(0, BK)
        left, right = tl.load(a + row * k + at[None, :]), tl.load(b + at[:, None] * n + col)
        total = tl.dot(left, right, total, input_precision="ieee" if EXACT else None)
    tl.store(out + row * n + col, total)


def _launch(kernel, a, b, **settings):
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n, device=a.device, dtype=a.dtype)
    exact = a.dtype == torch.float32
    kernel[lambda c: (m // c["BM"], n // c["BN"])](a, b, out, n, k, EXACT=exact, **settings)
    return out


def deep(a, b):
    return _launch(product, a, b, BM=64, BN=64, BK=128, num_stages=5)


def small(a, b):
    return _launch(product, a, b, BM=16, BN=16, BK=16)


_tuned = triton.autotune(
    [
        triton.Config({"BM": 64, "BN": 64, "BK": 128}, num_stages=5),
        triton.Config({"BM": 16, "BN": 16, "BK": 16}),
    ],
    key=[],
)(product)


def tuned(a, b):
    return _launch(_tuned, a, b)


def get_inputs():
    # 16 GB, which nothing may allocate.
    return [torch.randn(1 << 16, 1 << 16, dtype=torch.float16, device="cuda") for _ in range(2)]
