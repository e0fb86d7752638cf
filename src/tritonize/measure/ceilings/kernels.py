"""Triton kernels that each keep one part of a GPU as busy as it can be."""

# mypy: allow-untyped-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl

Probe = tuple[Callable[[], torch.Tensor], int]
"""A call, and the FLOPs or bytes that it gets through."""

_WARPS = 8
_CHAINS = 8  # a thread's; twice the latency of an FMA in cycles
FMA_BLOCK = 32 * _WARPS * _CHAINS
FMA_STEPS = 32  # so that the loop's own instructions take about 1% of the issue slots
READ_BLOCK = 32 * _WARPS * 16  # four 16-byte loads in flight for each thread


@triton.jit
def fma_chains(x_ptr, out_ptr, scale, shift, rounds, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    """Each element is a chain of its own. Floating-point steps cannot be folded into fewer."""
    lane = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + lane)
    scales = tl.zeros_like(x) + scale
    shifts = tl.zeros_like(x) + shift
    for _ in range(rounds):
        for _step in tl.static_range(STEPS):
            x = tl.fma(x, scales, shifts)
    tl.store(out_ptr + tl.program_id(0), tl.sum(x, axis=0))


@triton.jit
def reread(x_ptr, out_ptr, blocks, rounds, BLOCK: tl.constexpr):
    """Each program sums `rounds` blocks. ".cg" keeps them out of L1, so each comes from L2."""
    lane = tl.arange(0, BLOCK)
    first = tl.program_id(0)  # so that programs which run together read different blocks
    total = tl.zeros([BLOCK], tl.float32)
    for step in range(rounds):
        total += tl.load(x_ptr + (first + step) % blocks * BLOCK + lane, cache_modifier=".cg")
    tl.store(out_ptr + tl.program_id(0), tl.sum(total, axis=0))


def fma_probe(x: torch.Tensor, programs: int, rounds: int) -> Probe:
    """`x` has FMA_BLOCK elements."""
    out = x.new_empty(programs)

    def call() -> torch.Tensor:
        # The values swing about and shrink slowly, so their bits keep changing as real data's do.
        fma_chains[(programs,)](
            x, out, -0.9999, 0.5, rounds, FMA_BLOCK, FMA_STEPS, num_warps=_WARPS
        )
        return out

    return call, 2 * programs * FMA_BLOCK * rounds * FMA_STEPS


def read_probe(x: torch.Tensor, programs: int, rounds: int) -> Probe:
    out, blocks = x.new_empty(programs), x.numel() // READ_BLOCK

    def call() -> torch.Tensor:
        reread[(programs,)](x, out, blocks, rounds, READ_BLOCK, num_warps=_WARPS)
        return out

    return call, programs * rounds * READ_BLOCK * x.itemsize
