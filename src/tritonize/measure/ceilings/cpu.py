"""A CPU's ceilings, from PyTorch's own kernels, so that no compiler is needed.

Every figure is the best of many short samples. The probes take turns, so that a busy moment costs
each of them a few samples, and none of them all.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch

from tritonize.cores import usable_cpus
from tritonize.measure.ceilings import topology
from tritonize.measure.ceilings.products import DTYPES, precision, product
from tritonize.records.roofline import Ceilings, MemoryLevel, ThreadScaling

_BUDGET_SECONDS = 1.5
_FEWEST_TURNS = 3
_TURN_SECONDS = 0.004
_READ_BYTES = 32 << 20  # by each thread in one call, which makes the call's own cost negligible
_LEAST_COPY_BYTES, _MOST_COPY_BYTES = 64 << 20, 1 << 30
_PRODUCT_SIZES = (48, 96, 192, 384, 768, 1536, 3072)
_LONG_PRODUCT_SECONDS = 0.002
_CALLS_IN_A_SAMPLE = 100
_CPU = torch.device("cpu")


@dataclass
class _Probe:
    name: str
    threads: int
    call: Callable[[], object]
    work: float
    """Bytes, FLOPs or calls."""
    best_seconds: float = math.inf

    def take_turn(self) -> None:
        """At least two calls, since the first finds the caches cold and the threads asleep."""
        torch.set_num_threads(self.threads)
        calls, end = 0, perf_counter() + _TURN_SECONDS
        while calls < 2 or perf_counter() < end:
            began = perf_counter()
            self.call()
            self.best_seconds = min(self.best_seconds, perf_counter() - began)
            calls += 1


def identity(device: torch.device) -> dict[str, object]:
    threads, cpus = torch.get_num_threads(), usable_cpus()
    return {
        "device": topology.model_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cpus": len(cpus),
        "threads": threads,
        "caches": topology.cache_sizes(threads, cpus),
    }


def measure(device: torch.device) -> Ceilings:
    threads = torch.get_num_threads()
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length()))})
    caches = topology.cache_sizes(threads, usable_cpus())
    try:
        with precision(tf32=False):
            probes = _probes(counts, caches)
            turns, end = 0, perf_counter() + _BUDGET_SECONDS
            while turns < _FEWEST_TURNS or perf_counter() < end:
                for probe in probes:
                    probe.take_turn()
                turns += 1
    finally:
        torch.set_num_threads(threads)

    # A ceiling is the best at any count: on a busy machine, threads mostly wait for each other.
    def rate(name: str, among: list[int] = counts) -> float:
        return max(p.work / p.best_seconds for p in probes if p.name == name and p.threads in among)

    products = {probe.name: rate(probe.name) for probe in probes if probe.name in DTYPES}
    return Ceilings(
        memory=[
            MemoryLevel(name=name, bytes=size, gb_per_s=rate(name) / 1e9)
            for name, size in [*caches.items(), ("memory", None)]
        ],
        # A CPU multiplies these matrices with its vector FMAs, and nothing keeps them busier.
        flops_per_s={"fp32": products["matmul fp32"], "fp64": products["matmul fp64"], **products},
        launch_us=1e6 / rate("launch"),
        scaling=[
            ThreadScaling(
                threads=count,
                gb_per_s=rate("memory", [count]) / 1e9,
                flops_per_s=rate("matmul fp32", [count]),
            )
            for count in counts
        ],
    )


def _probes(counts: list[int], caches: dict[str, int]) -> list[_Probe]:
    threads = counts[-1]
    source = torch.ones(_copy_bytes(caches) // 4, dtype=torch.float32, device=_CPU)
    copy = functools.partial(torch.zeros_like(source).copy_, source)
    probes = []
    for count in counts:
        probes += [_Probe("memory", count, copy, 2 * source.nbytes), _convolution(count)]
        probes += _products("matmul fp32", count)
    for count in {1, threads}:
        for unit in DTYPES:
            if unit not in ("matmul fp32", "matmul tf32"):
                probes += _products(unit, count)
        nearer = 0
        for name, size in topology.cache_sizes(count, usable_cpus()).items():
            # Well past the nearer level, and well within this one, which others may be using too.
            probes.append(_rereading(name, min((nearer + size) // 2, 4 * nearer or size), count))
            nearer = size
    return [*probes, _launch(threads)]


def _copy_bytes(caches: dict[str, int]) -> int:
    """Of each side. Together they are four times the caches, where memory allows."""
    wanted = min(max(2 * sum(caches.values()), _LEAST_COPY_BYTES), _MOST_COPY_BYTES)
    return min(wanted, (topology.available_bytes() or 8 * wanted) // 8)


def _rereading(name: str, size: int, threads: int) -> _Probe:
    """Each thread sums its own block many times in one call, through a stride of zero."""
    count = max(size // threads // 1024, 1) * 256
    blocks = torch.ones(threads, 1, count, dtype=torch.float32, device=_CPU)
    repeated = blocks.expand(threads, max(_READ_BYTES // (4 * count), 2), count)
    return _Probe(name, threads, lambda: repeated.sum(dim=2), 4 * repeated.numel())


def _products(unit: str, threads: int) -> list[_Probe]:
    """The two largest that are still short. Emulated dtypes are slow even when small."""
    probes = []
    for size in _PRODUCT_SIZES:
        probes.append(_Probe(unit, threads, product(unit, size, _CPU), 2 * size**3))
        probes[-1].take_turn()
        # On a busy machine even a tiny product may wait milliseconds for its threads.
        is_small = DTYPES[unit].itemsize >= 4 and size < 384
        if probes[-1].best_seconds > _LONG_PRODUCT_SECONDS and not is_small:
            break
    return probes[-2:]


def _convolution(threads: int) -> _Probe:
    """Convolutions come from another library, which uses wider vectors on some CPUs."""
    image = torch.ones(threads, 128, 26, 26, dtype=torch.float32, device=_CPU)
    image = image.contiguous(memory_format=torch.channels_last)
    weight = image.new_ones(128, 128, 3, 3).contiguous(memory_format=torch.channels_last)
    call = functools.partial(torch.nn.functional.conv2d, image, weight)
    return _Probe("matmul fp32", threads, call, 2 * threads * 24 * 24 * weight.numel())


def _launch(threads: int) -> _Probe:
    one = torch.ones(1, dtype=torch.float32, device=_CPU)

    def calls() -> None:
        for _ in range(_CALLS_IN_A_SAMPLE):
            one.neg()

    return _Probe("launch", threads, calls, _CALLS_IN_A_SAMPLE)
