"""Kernels with one fault each, at the line that names its launcher, and healthy ones like them."""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh


@triton.jit
def column_sums(x_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    col = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + row * cols + col, mask=row < rows, other=0.0)  # columns
    tl.store(out_ptr + col, tl.sum(total))


def columns(x):
    out = x.new_empty(x.shape[1])
    column_sums[(x.shape[1],)](x, out, *x.shape, BLOCK=1024)
    return out


@triton.jit
def scale(x_ptr, out_ptr, n, STRIDE: tl.constexpr, BLOCK: tl.constexpr):  # one_warp
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i * STRIDE, mask=i < n)  # strided tiny_blocks
    tl.store(out_ptr + i, 2 * x, mask=i < n)  # narrow


def strided(x, stride=32, block=1024):
    out = x.new_empty(len(x) // stride)
    scale[(triton.cdiv(len(out), block),)](x, out, len(out), stride, block)
    return out


def narrow(x):
    return strided(x, 1)


def one_warp(x):
    out = torch.empty_like(x)
    scale[(len(x) // 32,)](x, out, len(x), 1, 32, num_warps=1)
    return out


def tiny_blocks(x):
    return strided(x, 1, 32)


@triton.jit
def scatter_columns(x_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols)
    tl.store(out_ptr + col * rows + row, x, mask=col < cols)  # transposed


def transposed(x):
    out = x.new_empty(x.shape[::-1])
    scatter_columns[triton.cdiv(x.shape[1], 1024), len(x)](x, out, *x.shape, BLOCK=1024)
    return out


@triton.jit
def pair_sums(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    even = tl.load(x_ptr + 2 * i, mask=i < n)
    odd = tl.load(x_ptr + 2 * i + 1, mask=i < n)
    tl.store(out_ptr + i, even + odd, mask=i < n)


def interleaved(x):
    out = x.new_empty(len(x) // 2)
    pair_sums[(triton.cdiv(len(out), 1024),)](x, out, len(out), BLOCK=1024)
    return out


@triton.jit
def whole_rows(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at)  # spilling
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + at, weights / tl.sum(weights))


def spilling(x):
    out = torch.empty_like(x)
    whole_rows[(len(x),)](x, out, x.shape[1], BLOCK=x.shape[1], num_warps=32)
    return out


@triton.jit
def sweep(x_ptr, out_ptr, n, BLOCK: tl.constexpr):  # few_programs
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, tl.sin(tl.load(x_ptr + i, mask=i < n)), mask=i < n)


def few_programs(x, programs=8):
    out = torch.empty_like(x)
    sweep[(programs,)](x, out, len(x), BLOCK=1024)
    return out


def persistent(x):
    return few_programs(x, 8 * torch.cuda.get_device_properties(0).multi_processor_count)


@triton.jit
def product(a_ptr, b_ptr, out_ptr, n, HOW: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, n, STEP):
        k = start + tl.arange(0, STEP)
        a, b = tl.load(a_ptr + row * n + k[None, :]), tl.load(b_ptr + k[:, None] * n + col)
        if HOW == "broadcast":
            total += tl.sum(a[:, None, :] * tl.trans(b)[None, :, :], axis=2)  # broadcast
        elif HOW == "recognised":
            total += tl.sum(a[:, :, None] * b[None, :, :], axis=1)
        else:
            total = tl.dot(a, b, total, input_precision=HOW)  # ieee
    tl.store(out_ptr + row * n + col, total)


def matmul(a, how="tf32", tile=128, step=32):
    out, tiles = torch.empty_like(a), len(a) // tile
    product[tiles, tiles](a, a.clone(), out, len(a), how, tile, step, num_warps=8)
    return out


def ieee(a):
    return matmul(a, "ieee", 64, 16)


def recognised(a):
    return matmul(a, "recognised", 32, 16)


def broadcast(a):
    return matmul(a, "broadcast", 32, 16)


@triton.jit
def three_passes(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * cols + tl.arange(0, BLOCK)
    top, total = -float("inf"), 0.0
    for start in range(0, cols, BLOCK):
        top = tl.maximum(top, tl.max(tl.load(x_ptr + at + start)))
    for start in range(0, cols, BLOCK):
        total += tl.sum(tl.exp(tl.load(x_ptr + at + start) - top))  # thrice
    for start in range(0, cols, BLOCK):
        tl.store(out_ptr + at + start, tl.exp(tl.load(x_ptr + at + start) - top) / total)


def thrice(x):
    out = torch.empty_like(x)
    three_passes[(len(x),)](x, out, x.shape[1], BLOCK=1024)
    return out


@triton.jit
def each_copy(x_ptr, out_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))  # far_apart
    slot = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(out_ptr + slot, tl.sum(x * tl.program_id(1)))


def far_apart(x):
    out = x.new_empty(4, len(x) // 2048)
    each_copy[out.shape[::-1]](x, out, BLOCK=2048)
    return out


@triton.jit
def take(x_ptr, index_ptr, out_ptr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + i)
    tl.store(out_ptr + i, tl.load(x_ptr + index))  # gather


def gather(x, index):
    out = x.new_empty(len(index))
    take[(len(index) // 128,)](x, index, out, BLOCK=128)
    return out


def sorted_gather(x):
    return gather(x, torch.arange(len(x), device=x.device, dtype=torch.int32))


@triton.jit
def count_up(index_ptr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(index_ptr + i, i)


def computed_gather(x):
    index = torch.empty(len(x), device=x.device, dtype=torch.int32)
    count_up[(len(x) // 1024,)](index, BLOCK=1024)
    return gather(x, index)


@triton.autotune(
    [triton.Config({"ROWS": 256, "COLS": 1}), triton.Config({"ROWS": 8, "COLS": 128})], key=[]
)
@triton.jit
def add_tiles(x_ptr, out_ptr, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)
    tl.atomic_add(out_ptr + col, tl.sum(tl.load(x_ptr + row * cols + col[None, :]), 0))


def tuned(x):
    out, (rows, cols) = x.new_zeros(x.shape[1]), x.shape
    add_tiles[lambda c: (rows // c["ROWS"], cols // c["COLS"])](x, out, cols)
    return out


@triton.jit
def on_this_sm(out_ptr, n, BLOCK: tl.constexpr):
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1)
    for start in range(0, n, BLOCK):
        tl.store(out_ptr + start + tl.arange(0, BLOCK), sm)


def assembly(x):
    on_this_sm[(8,)](x, len(x), BLOCK=1024)
    return x


def several(x):
    return narrow(narrow(strided(x)))


@triton.jit
def tanh_rows(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    start = 0
    while start < cols:
        at = tl.program_id(0) * cols + start + tl.arange(0, BLOCK)
        tl.store(out_ptr + at, 1 + tanh(tl.load(x_ptr + at)))
        start += BLOCK


def by_name(x):
    out = torch.empty_like(x)
    tanh_rows[(len(x),)](x, out, x.shape[1], BLOCK=1024)
    return out


@triton.jit
def outer_products(a_ptr, out_ptr, n):
    row, col = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32)
    total = tl.zeros([32, 32], tl.float32)
    for k in range(n):
        a, b = tl.load(a_ptr + row * n + k), tl.load(a_ptr + k * n + col)
        total += a[:, None] * b[None, :]  # outer
    tl.store(out_ptr + row[:, None] * n + col[None, :], total)


def outer(a):
    out = torch.empty_like(a)
    outer_products[len(a) // 32, len(a) // 32](a, out, len(a))
    return out
