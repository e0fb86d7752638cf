"""The least that shows that torch, Triton, its compilers and the driver work together."""

import torch
import triton
import triton.language as tl


@triton.jit
def _count(out_ptr):  # type: ignore[no-untyped-def]
    tl.store(out_ptr + tl.arange(0, 32), tl.arange(0, 32))


def runs(device: str) -> bool:
    out = torch.zeros(32, dtype=torch.int32).to(device)
    _count[(1,)](out)
    return out.tolist() == list(range(32))
