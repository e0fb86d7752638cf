"""A GPU's ceilings. The copy and the launch are timed as contenders are; the rest are warm."""

import contextlib
import itertools
import statistics

import torch

from tritonize.compat.torch_timing import hold_stream
from tritonize.errors import TritonizeError
from tritonize.measure.ceilings.products import DTYPES, precision, product
from tritonize.measure.surroundings import driver_version
from tritonize.measure.timer import Thunk, device_times, dirty_bytes
from tritonize.records.roofline import Ceilings, MemoryLevel

_COPY_BYTES = 1 << 30
_PROGRAMS_PER_SM = 48  # whole waves, whether 3, 4, 6 or 8 programs fit an SM at once
_ROUNDS = 64
_PRODUCT_SIZES = (1024, 2048, 4096, 8192)
_LONG_PRODUCT_US = 1000.0  # a product this long fills the GPU, and a larger one is no faster
_PROBE_US = 15_000.0
_MOST_CALLS = 12
_SINCE_CAPABILITY = {"matmul tf32": (8, 0), "matmul bf16": (8, 0), "matmul int8": (8, 0)}


def identity(device: torch.device) -> dict[str, object]:
    """With the card's own id, since two of one model may have different power limits."""
    card = torch.cuda.get_device_properties(device)
    return {
        "device": card.name,
        "uuid": card.uuid,
        "multiprocessors": card.multi_processor_count,
        "driver": driver_version(),
    }


def measure(device: torch.device) -> Ceilings:
    with torch.cuda.device(device):
        device = torch.device("cuda", torch.cuda.current_device())
        cache, plain = _kernel_rates(device)
        memory = MemoryLevel(name="memory", bytes=None, gb_per_s=copy_bandwidth())
        flag = torch.empty(1, device=device)
        launches = device_times({"launch": lambda: flag.fill_(1.0)}, 0.03)["launch"]
        products = _product_rates(device)  # last, since they heat the GPU most
        torch.cuda.empty_cache()
    return Ceilings(
        memory=[cache, memory], flops_per_s=plain | products, launch_us=statistics.median(launches)
    )


def copy_bandwidth(budget: float = 0.05) -> float:
    """The rate of a large copy in GB/s, counting the bytes read and the bytes written."""
    count = (min(_COPY_BYTES, _free_bytes(4 * _COPY_BYTES) // 4) >> 20 << 20) // 4
    # Zeros draw less power than real data. A generator of its own leaves the user's state alone.
    generator = torch.Generator("cuda")
    source = torch.rand(count, generator=generator, dtype=torch.float32, device="cuda")
    target = torch.empty_like(source)
    dirty = dirty_bytes(source.nbytes, target.nbytes)
    samples = device_times({"copy": lambda: target.copy_(source)}, budget, dirty)["copy"]
    return 2 * source.nbytes / statistics.median(samples) / 1e3


def _kernel_rates(device: torch.device) -> tuple[MemoryLevel, dict[str, float]]:
    # Imported here, so that measuring a CPU needs no Triton.
    from tritonize.compat.triton_jit import interpreting
    from tritonize.launches.compile import precompile
    from tritonize.launches.record import record_launches
    from tritonize.measure.ceilings import kernels

    if interpreting():
        raise TritonizeError("Nothing is timed in Triton's interpreter. Unset TRITON_INTERPRET.")
    card, generator = torch.cuda.get_device_properties(device), torch.Generator(device)
    programs = _PROGRAMS_PER_SM * card.multi_processor_count

    def random(count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.rand(count, generator=generator, dtype=dtype, device=device)

    # A quarter of L2: large GPUs split it in two, and keep a line in both halves.
    cached = random(max(card.L2_cache_size // 16, kernels.READ_BLOCK), torch.float32)
    probes = {
        "fp32": kernels.fma_probe(random(kernels.FMA_BLOCK, torch.float32), programs, _ROUNDS),
        "fp64": kernels.fma_probe(random(kernels.FMA_BLOCK, torch.float64), programs, _ROUNDS),
        "L2": kernels.read_probe(cached, programs, _ROUNDS),
    }
    precompile(record_launches(lambda: [call() for call, _ in probes.values()]))
    for call, _ in probes.values():
        call()
    hold_stream(50_000)  # the GPU's clocks fell while it waited for the compiler
    rates = {name: 1e6 * work / _best_us(call) for name, (call, work) in probes.items()}
    return MemoryLevel(name="L2", bytes=card.L2_cache_size, gb_per_s=rates.pop("L2") / 1e9), rates


def _product_rates(device: torch.device) -> dict[str, float]:
    rates, capability = {}, torch.cuda.get_device_capability(device)
    for unit in DTYPES:
        # Whether the library takes int8 also depends on its build.
        lacking = contextlib.suppress(*([RuntimeError] if unit == "matmul int8" else []))
        if capability >= _SINCE_CAPABILITY.get(unit, (0, 0)):
            with lacking, precision(tf32=unit == "matmul tf32"):
                rates[unit] = _product_rate(unit, device)
    return rates


def _product_rate(unit: str, device: torch.device) -> float:
    best = 0.0
    for size in _PRODUCT_SIZES:
        needed = 8 * size**2 * max(DTYPES[unit].itemsize, 2)
        if best and _free_bytes(needed) < needed:
            break
        elapsed_us = _best_us(product(unit, size, device))
        best = max(best, 2e6 * size**3 / elapsed_us)
        if elapsed_us > _LONG_PRODUCT_US:
            break
    return best


def _best_us(call: Thunk) -> float:
    """The shortest of a few calls in a row: a burst, as a contender's samples are."""
    call()
    (first_us,) = _in_a_row(call, 1)
    return min(first_us, *_in_a_row(call, min(int(_PROBE_US / first_us) + 1, _MOST_CALLS)))


def _in_a_row(call: Thunk, count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    hold_stream(200 + 50 * count)  # the host gets ahead, so that the GPU never waits for a launch
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _free_bytes(wanted: int) -> int:
    """If there is less than is wanted, PyTorch's allocator first gives back what it can."""
    if torch.cuda.mem_get_info()[0] < wanted:
        torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
