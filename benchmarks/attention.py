"""Time attention beside cuDNN, FlashAttention-2 and FlexAttention, in bf16. Needs a GPU.

python benchmarks/attention.py [CASE...]      # as 128,8192,causal or 64,2048,full; or paged
"""

import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from unittest import mock

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tritonize import ops
from tritonize.measure.ceilings import copy_bandwidth
from tritonize.measure.timer import device_times
from tritonize.ops.kernels.attention import ATTENTION_HOPPER

TOKENS, HIDDEN = 16384, 2048
CASES = itertools.product(["64", "128"], ["2048", "4096", "8192", "16384"], ["full", "causal"])


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def medians(calls: dict[str, Callable]) -> dict[str, float]:
    return {name: statistics.median(us) for name, us in device_times(calls, 0.25).items()}


def pytorchs(backend: SDPBackend, *inputs: torch.Tensor, is_causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return sdpa(*inputs, is_causal=is_causal)


def portably(function: Callable, *args: object, **options: object) -> object:
    with mock.patch.dict(ATTENTION_HOPPER, wanted=False):
        return function(*args, **options)


def errors(kernel: Callable, inputs: list[torch.Tensor], grad: torch.Tensor, causal: bool) -> list:
    """Of the result and the three gradients against float64, on one head."""

    def run(function: Callable, dtype: torch.dtype) -> list[torch.Tensor]:
        few = [x[:1, :1].detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*few, is_causal=causal)
        return [out.detach(), *torch.autograd.grad(out, few, grad[:1, :1].to(dtype))]

    pairs = zip(run(kernel, torch.bfloat16), run(sdpa, torch.float64), strict=True)
    return [float((ours - exact).norm() / exact.norm()) for ours, exact in pairs]


def dense(size: int, length: int, causal: bool) -> bool:
    *inputs, grad = (randn(TOKENS // length, HIDDEN // size, length, size) for _ in range(4))
    kernels = {
        "cuDNN": functools.partial(pytorchs, SDPBackend.CUDNN_ATTENTION),
        "FA2": functools.partial(pytorchs, SDPBackend.FLASH_ATTENTION),
        "portable": functools.partial(portably, ops.attention),
        "ours": ops.attention,
    }
    mask = (
        create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length) if causal else None
    )
    torch.compiler.reset()
    flex = functools.partial(torch.compile(flex_attention, dynamic=False), *inputs, block_mask=mask)
    calls = {name: functools.partial(f, *inputs, is_causal=causal) for name, f in kernels.items()}
    forward = medians({"flex": flex} | calls)

    tracked = [x.detach().requires_grad_() for x in inputs]
    outs = {name: kernel(*tracked, is_causal=causal) for name, kernel in kernels.items()}
    calls = {
        name: functools.partial(torch.autograd.grad, out, tracked, grad, retain_graph=True)
        for name, out in outs.items()
    }
    backward = medians(calls | {"portable": functools.partial(portably, calls["portable"])})
    ours, theirs = (errors(kernels[name], inputs, grad, causal) for name in ("ours", "FA2"))
    error = max(own / peer for own, peer in zip(ours, theirs, strict=True))

    flops = 4e-6 * TOKENS * HIDDEN * length / (1 + causal)
    ahead = forward["ours"] < min(forward["flex"], forward["FA2"])
    ratios = [times["cuDNN"] / times["ours"] for times in (forward, backward)]
    met = (
        ahead and ratios[0] >= 0.95,
        ratios[1] >= 0.75 and backward["FA2"] >= 1.25 * backward["ours"],
    )
    cells = [f"{size}, {length:,}{', causal' * causal}"]
    for times, work, ratio, fine in zip((forward, backward), (1, 2.5), ratios, met, strict=True):
        cells += [f"{work * flops / us:.0f}" for us in times.values()]
        cells.append(f"{ratio:.2f}x" if fine else f"**{ratio:.2f}x**")
    print(f"| {' | '.join(cells)} | {error:.2f}x |", flush=True)
    return all(met) and error <= 2


def paged(batch: int, length: int, bar: float) -> bool:
    k, v, q = *(randn(batch * length // 16, 16, 8, 128) for _ in range(2)), randn(batch, 32, 128)
    table = torch.randperm(len(k), device="cuda").int().view(batch, -1)
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    call = functools.partial(ops.paged_attention, q, k, v, table, lengths)
    last = (x[table[-1].long()].view(length, 8, 128).transpose(0, 1).double() for x in (k, v))
    exact = sdpa(q[-1].view(8, 4, 128).double(), *last).view(32, 128)
    assert (call()[-1] - exact).norm() < 5e-3 * exact.norm()
    us = medians({"ours": call})["ours"]
    share = 2 * k.nbytes / us / 1e3 / copy_bandwidth()
    print(
        f"Paged, batch {batch}, {length:,} keys: {us:.1f} us, {share:.1%} of copy; bar {bar:.0%}."
    )
    return share >= bar


def main() -> int:
    each = "cuDNN | FA2 | Portable | Ours | Of cuDNN"
    print(f"| Head size, length | Forward: Flex | {each} | Backward: {each} | Error over FA2's |")
    print("|---" * 13 + "|")
    met = []
    for case in sys.argv[1:] or [*map(",".join, CASES), "paged"]:
        if case == "paged":
            met += [paged(64, 4096, 0.9), paged(1, 131072, 0.8)]
        else:
            size, length, mask = case.split(",")
            met.append(dense(int(size), int(length), mask == "causal"))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
