"""Offsets that must be sorted and end at the length, so the file makes its own inputs."""

import torch
import triton
import triton.language as tl


def reference(x, offsets):
    return torch.segment_reduce(x, "sum", offsets=offsets)


def make_inputs(seed):
    lengths = torch.randint(0, 300, (5 + seed % 20,), device="cpu")
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return [torch.randn(int(offsets[-1])), offsets]


@triton.jit
def segment_sum(x_ptr, offsets_ptr, out_ptr, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    first, stop = tl.load(offsets_ptr + segment), tl.load(offsets_ptr + segment + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(first, stop, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + i, mask=i < stop, other=0.0)
    tl.store(out_ptr + segment, tl.sum(total))


def candidate(x, offsets):
    out = x.new_empty(len(offsets) - 1)
    segment_sum[(len(out),)](x, offsets, out, BLOCK=128)
    return out
