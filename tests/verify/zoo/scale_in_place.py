"""Changes its argument and returns it, autotuned."""

import torch
import triton
import triton.language as tl


def reference(x):
    return x.mul_(3)


def get_inputs():
    return [torch.rand(1 << 20)]


CONFIGS = [triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})]


@triton.autotune(CONFIGS, key=["n"], restore_value=["x_ptr"])
@triton.jit
def scale(x_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * stride, mask=i < n)
    tl.store(x_ptr + i * stride, x * 3, mask=i < n)


def candidate(x):
    scale[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x), x.stride(0))
    return x
