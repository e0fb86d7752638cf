"""What the current GPU can do at best, measured in the way that contenders are."""

import statistics

import torch

from tritonize.measure.timer import device_times

_COPY_BYTES = 1 << 30


def copy_bandwidth(budget: float = 0.05) -> float:
    """The rate of a large copy in GB/s, counting the bytes read and the bytes written."""
    free, _ = torch.cuda.mem_get_info()
    if free < 4 * _COPY_BYTES:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
    count = (min(_COPY_BYTES, free // 4) >> 20 << 20) // 4
    # Zeros draw less power than real data. A generator of its own leaves the user's state alone.
    generator = torch.Generator("cuda")
    source = torch.rand(count, generator=generator, dtype=torch.float32, device="cuda")
    target = torch.empty_like(source)
    samples = device_times({"copy": lambda: target.copy_(source)}, budget)["copy"]
    return 2 * source.nbytes / statistics.median(samples) / 1e3


def share_of_copy(compulsory_bytes: int, device_us: float, copy_gb_per_s: float) -> float | None:
    """How near a call comes to the memory limit. None for one that need move no bytes."""
    if not compulsory_bytes or not device_us:
        return None
    return compulsory_bytes / device_us / 1e3 / copy_gb_per_s
