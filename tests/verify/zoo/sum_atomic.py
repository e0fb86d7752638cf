"""A sum by atomics, autotuned, so that the total must be reset between configurations."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x.sum()


def get_inputs():
    return [torch.rand(120)]


CONFIGS = [triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})]


@triton.autotune(CONFIGS, key=["n"], reset_to_zero=["out_ptr"])
@triton.jit
def total(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x_ptr + i * stride, mask=i < n, other=0.0))
    tl.atomic_add(out_ptr, part)


def candidate(x):
    out = x.new_zeros(())
    total[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), x.stride(0))
    return out
