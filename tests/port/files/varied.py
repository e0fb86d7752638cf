"""Kernels whose occupancy has every limiter that an H100 knows."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def copy(x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(x + BLOCK + i, tl.load(x + i))


@triton.jit
def normalise(x, BLOCK: tl.constexpr):
    row = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), row / tl.sum(row * row))


@triton.jit
def transpose(x, ROWS: tl.constexpr, COLS: tl.constexpr):
    row, col = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    tl.store(x + 65536 + col * ROWS + row, tl.load(x + row * COLS + col))


@triton.jit
def product(x, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    side, deep = tl.arange(0, TILE), tl.arange(0, DEPTH)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, DEPTH):
        left = tl.load(x + side[:, None] * k + start + deep[None, :])
        total = tl.dot(left, tl.load(x + (start + deep[:, None]) * TILE + side[None, :]), total)
    tl.store(x + side[:, None] * TILE + side[None, :], total)


@triton.jit
def described(x, k):
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, k, 64):
        total = tl.dot(x.load([0, start]), x.load([start, 0]), total)
    x.store([0, 0], total.to(tl.float16))


def launch_all(x, half):
    for warps in (1, 2, 4, 8, 32):
        copy[(1,)](x, 128 * warps, num_warps=warps)
    for block, warps in ((1024, 1), (2048, 1), (4096, 2), (8192, 4), (8192, 8), (32768, 32)):
        normalise[(1,)](x, block, num_warps=warps)
    for most in (40, 72):
        normalise[(1,)](x, 8192, num_warps=4, maxnreg=most)
    for rows, cols, warps in ((32, 32, 1), (64, 64, 2), (64, 128, 8)):
        transpose[(1,)](x, rows, cols, num_warps=warps)
    for tile, depth, warps, stages in (
        (16, 64, 1, 4),
        (32, 32, 2, 5),
        (64, 32, 4, 2),
        (64, 64, 4, 3),
        (64, 128, 4, 7),
        (64, 128, 4, 9),  # too large for any GPU
        (128, 32, 8, 3),
    ):
        product[(1,)](half, 1024, tile, depth, num_warps=warps, num_stages=stages)
    described[(1,)](TensorDescriptor.from_tensor(half, [64, 64]), 1024)


def get_inputs():
    return [torch.empty(1 << 20), torch.empty(1024, 1024, dtype=torch.float16)]
