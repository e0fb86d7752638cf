"""Kernels, and the steps of test_compile.py that need a process that does not interpret."""

import torch
import triton
import triton.language as tl

from tritonize.compat import triton_jit
from tritonize.launches.compile import compile_launches, precompile
from tritonize.launches.record import record_launches
from tritonize.targets import target_named


@triton.jit
def increment(x_ptr, out_ptr, n, BLOCK: tl.constexpr = 1024):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, mask=i < n) + 1, mask=i < n)


@triton.jit
def transpose(x_ptr, out_ptr, N: tl.constexpr):
    i = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out_ptr + i, tl.trans(tl.load(x_ptr + i)))


@triton.jit
def with_grid(x_ptr, grid):
    tl.store(x_ptr, grid)


@triton.jit
def with_debug(x_ptr, debug):
    tl.store(x_ptr, debug)


def compile_with_tritons_names():
    x = torch.zeros(1, device="meta")
    launches = record_launches(lambda: (with_grid[(1,)](x, 2.0), with_debug[(1,)](x, 2.0)))
    return compile_launches(launches, target_named("sm_90"))


def launch_several(device):
    x = torch.zeros(4097, device=device)
    increment[(1,)](x, x, 1000, BLOCK=1000)
    increment[(4,)](x[:-1], torch.empty_like(x), 4096)
    increment[(4,)](x[1:], torch.empty_like(x), 4096)
    increment[(4, 70_000)](x[:-1], torch.empty_like(x), 4096)
    transpose[(1,)](x, torch.empty_like(x), 64)


def compile_several(name):
    return compile_launches(record_launches(lambda: launch_several("meta")), target_named(name))


def cache_hits_after_precompile(device):
    """Whether each launch that can compile finds its binary in the disk cache."""
    launches = record_launches(lambda: launch_several(device))
    precompile(launches)
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    for launch in launches[1:]:
        launch.kernel.warmup(*launch.arguments.values(), grid=launch.grid, **launch.options)
    return hits


def cache_hits_on_an_absent_gpu():
    with triton_jit.targeting("cuda", 90, 32):
        return cache_hits_after_precompile("meta")
