"""Launchers that each bake something else into a recording. Tests append `get_inputs`."""

import collections
import random

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, stride, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i * stride, mask=i < n) * factor, mask=i < n)


def scale_into(x, out, factor):
    scale_kernel[(triton.cdiv(len(x), 64),)](x, out, len(x), x.stride(0), factor, BLOCK=64)
    return out


def scale(x, factor):
    return scale_into(x, torch.empty(len(x), device="cuda"), factor)


Pair = collections.namedtuple("Pair", ["front", "bits"])


def structured(xs, options):
    out = torch.full((2, 100), -float("inf"), device=xs[0].device)
    scale_into(scale(xs[0], options["factor"]), out[1], 2.0)
    out[1, 90:] = 7
    tripled = scale(xs[1], 3.0)
    pair = Pair(xs[0][4:8], out.view(torch.int32))
    return {"out": out, "pair": pair, "rest": [xs[1], tripled, None, out.shape, 0.5]}


def in_place(x, y):
    scale_into(y, x, 2.0)


def second_half(x, y):
    return scale(x, 2.0), y[1:]


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(100, 1)
        self.factor = 2.0

    def forward(self, x):
        return scale(x, self.factor), scale(self.inner.weight[0], self.factor)


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(100)

    def forward(self, x):
        self.last = scale(x, 2.0)
        return x


class WithoutBias(torch.nn.Linear):
    def __init__(self, bias=False):
        super().__init__(100, 100, bias)

    def forward(self, x):
        return scale(x if self.bias is None else self.bias, 2.0)


@torch.library.custom_op("bundle_samples::scale_into", mutates_args=["out"])
def scale_op(x: torch.Tensor, out: torch.Tensor) -> None:
    scale_into(scale(x, 2.0), out, 2.0)


def through_an_operator(x, out):
    scale_op(x, out)


def by_capability(x):
    return scale(x, float(torch.cuda.get_device_capability()[0]))


def only_on_hopper(x):
    assert torch.cuda.get_device_capability() == (9, 0), "needs Hopper"
    return scale(x, 2.0)


def warmed_up(x):
    out = torch.empty_like(x)
    kernel = scale_kernel.warmup(x, out, len(x), 1, 2.0, BLOCK=64, grid=(1,))
    kernel._init_handles()
    assert kernel.n_regs > 0
    kernel[(2, 1, 1)](x, out, len(x), 1, 2.0, 64)
    return out


def with_attributes(x, cluster):
    out = torch.empty_like(x)
    if cluster:
        scale_kernel[(2,)](x, out, 100, 1, 2.0, BLOCK=64, num_ctas=2)
    else:
        scale_kernel[(1,)](x, out, 50, 1, 2.0, BLOCK=64, launch_cooperative_grid=True)
        scale_kernel[(1,)](x[50:], out[50:], 50, 1, 2.0, BLOCK=64, launch_pdl=True)
    return out


@triton.jit
def mixed_kernel(out_ptr, absent_ptr, pair, flag, large, negative, exact: tl.float64):
    tl.store(out_ptr, tl.load(pair[0]).to(tl.float64) + pair[1])
    tl.store(out_ptr + 1, tl.where(flag, large, negative).to(tl.float64))
    tl.store(out_ptr + 2, negative.to(tl.float64))
    tl.store(out_ptr + 3, exact)


def mixed(x):
    out = x.new_empty(4, dtype=torch.float64)
    mixed_kernel[(1,)](out, None, (x[1:], 5), True, 2**40, -3, 0.1)
    return out


@triton.jit
def product_kernel(a, b, out, k, TILE: tl.constexpr):
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, k, TILE):
        total += tl.dot(a.load([row, start]), b.load([start, col]))
    out.store([row, col], total.to(tl.float16))


def host_descriptors(a, b):
    out = a.new_empty(len(a), b.shape[1])
    descriptors = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, out)]
    product_kernel[len(a) // 64, b.shape[1] // 64](*descriptors, len(b), TILE=64, num_stages=4)
    return out


@triton.jit
def copy_kernel(x_ptr, out_ptr, rows):
    source = tl.make_tensor_descriptor(x_ptr, [rows, 32], [32, 1], [8, 32])
    destination = tl.make_tensor_descriptor(out_ptr, [rows, 32], [32, 1], [8, 32])
    destination.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]))


def device_descriptors(x):
    out = torch.empty_like(x)
    copy_kernel[(len(x) // 8,)](x, out, len(x))
    return out


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128)], key=["n"])
@triton.jit
def fill_kernel(out_ptr, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, 1, mask=i < n)


def autotuned(x):
    fill_kernel[lambda meta: (1, triton.cdiv(len(x), meta["BLOCK"]))](x, len(x))


@triton.jit
def pointers_kernel(a_ptr, b_ptr, c_ptr, d_ptr, e_ptr, index_ptr, n):
    for _ in range(n):
        tl.store(b_ptr + tl.load(index_ptr), tl.load(a_ptr))
        a_ptr += 1
        b_ptr += 1
    if n > 3:
        place = tl.atomic_add(d_ptr, 1)
        chosen = c_ptr + place.to(tl.int32)
    else:
        chosen = b_ptr
    tl.store(chosen, tl.load(a_ptr))
    while tl.load(a_ptr) > 0:
        tl.store(e_ptr, 0)
        a_ptr += 1
        e_ptr += 1


def carried_pointers(a, b, c, d, e, index):
    pointers_kernel[(1,)](a, b, c, d, e, index, 7)


def seeded(n):
    seeds = torch.randint(5, 1000, (n,), device="cuda")
    return scale(seeds, 1.0)


TABLE = torch.ones(100)


def adds(x):
    return scale(x, 2.0) + 1


def copies(x):
    return scale(x.flip(0).contiguous(), 2.0)


def hides_its_work(x):
    try:
        x.mul_(2)
    except Exception:
        x = x[:]
    return scale(x, 2.0)


def reads(x):
    return scale(x, x[0].item())


def uploads(x):
    return scale(torch.tensor([1.0, 2.0], device=x.device), 2.0)


def draws(x):
    return scale(torch.rand_like(x), 2.0)


def draws_on_the_host(x):
    return scale(x, random.random())


def takes_an_address(x):
    return scale(x, x.data_ptr())


def uses_a_global(x):
    return scale(TABLE, 2.0)


def divides_its_grid(x):
    scale_kernel[(len(x) / 64,)](x, x, len(x), 1, 2.0, BLOCK=64)


def passes_its_offset(x):
    return scale(x, x.storage_offset() + 2.0)


def starts_at_the_storage(x):
    return scale(x.as_strided((50,), (2,), 0), 2.0)


def counts_from_its_offset(x):
    return scale(x.contiguous().as_strided((48,), (2,), x.storage_offset() + 4), 2.0)


@torch.inference_mode()
def copies_for_inference(x):
    return scale(x[::2].contiguous(), 2.0)


def launches_nothing(x):
    return x[1:]
