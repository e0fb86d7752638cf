"""Complex arguments, seen as pairs of floats."""

import torch
import triton
import triton.language as tl


def reference(x, y):
    return x * y.conj()


def get_inputs():
    return [torch.randn(1 << 20, dtype=torch.complex64) for _ in range(2)]


@triton.jit
def product(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    pair = 2 * i + tl.arange(0, 2)[None, :]
    a, b = tl.split(tl.load(x_ptr + pair, mask=i < n))
    c, d = tl.split(tl.load(y_ptr + pair, mask=i < n))
    tl.store(out_ptr + pair, tl.join(a * c + b * d, b * c - a * d), mask=i < n)


def candidate(x, y):
    out = x.new_empty(x.shape)
    pairs = [torch.view_as_real(z.contiguous()) for z in (x, y, out)]
    product[(triton.cdiv(len(x), 2048),)](*pairs, len(x), BLOCK=2048)
    return out
