"""Launches that some GPU cannot make."""

import os

import torch
import triton
import triton.language as tl


@triton.jit
def copy(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i))


@triton.jit
def to_fp8(x):
    tl.store(x, tl.load(x).to(tl.float8e4nv).to(tl.float32))


@triton.jit
def elected(x):
    code: tl.constexpr = "{ .reg .pred p; elect.sync $0|p, $1; }"
    tl.store(x, tl.inline_asm_elementwise(code, "=r,r", [tl.program_id(0)], tl.int32, True, 1))


@triton.jit
def quick_tanh(x):
    code: tl.constexpr = "tanh.approx.f32 $0, $1;"
    tl.store(x, tl.inline_asm_elementwise(code, "=f,f", [tl.load(x)], tl.float32, True, 1))


@triton.jit
def described(x):
    tiles = tl.make_tensor_descriptor(x, [32, 32], [32, 1], [8, 32])
    tiles.store([8, 0], tiles.load([0, 0]))


@triton.constexpr_function
def abort_if(wanted):
    """Ends the compiler's process, as LLVM does when it gives up."""
    return os.__dict__["abort"]() if wanted else 0


@triton.jit
def fatal(x, ON_AMPERE: tl.constexpr):
    tl.store(x, abort_if(ON_AMPERE))


def launch_all(x):
    copy[lambda c: (1, len(x) // c["BLOCK"])](x, x, BLOCK=64)
    copy[(1,)](x, x, BLOCK=2048, num_warps=32)
    to_fp8[(1,)](x)
    elected[(1,)](x)
    quick_tanh[(1,)](x)
    described[(1,)](x)
    fatal[(1,)](x, torch.cuda.get_device_capability()[0] == 8)


def needs_hopper(x):
    assert torch.cuda.get_device_capability() >= (9, 0), "needs Hopper"
    copy[(1,)](x, x, BLOCK=64)


def dies_on_amd(x):
    if torch.version.hip:
        os.abort()
    copy[(1,)](x, x, BLOCK=64)


def get_inputs():
    return [torch.randn(1 << 23)]
