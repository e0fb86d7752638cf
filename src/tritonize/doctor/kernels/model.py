"""How much of a kernel's time a fix could save.

A unit's share of peak says how long its work takes at least. A fix removes a part of some units'
work, and the busiest unit that it leaves alone sets the new time. docs/doctor-kernels.md has each
rule's estimate.
"""

from dataclasses import dataclass

from tritonize.doctor.kernels.record import Kernel
from tritonize.records.figures import percent

ROOF = 0.9
"""The share of a unit's peak that good kernels reach."""
NEAR_PEAK = 0.8
"""From here on, NVIDIA too says that the unit is the limit."""
IDLE = 0.6
"""With every unit below this, NVIDIA too says that latency is the limit."""
FIXED_US = 3.0
"""Starting and draining a launch, which no change to its code removes."""
LEAST_GAIN = 0.1
LEAST_SAVING_US = 2.0
WARP = 32


@dataclass(frozen=True)
class Fault:
    evidence: str
    gain: float | None
    """The share of the launch's time that a fix could save; None where nothing says."""
    size: float = 0.0
    """Orders the faults that have no gain."""
    first: str = ""
    """Advice for this case, which replaces the rule's own except in a library's kernel."""


class NotMeasuredError(Exception):
    """A rule lacks a figure that could change its answer."""


def measured(*choices: float | None) -> float:
    """The first that is known."""
    for choice in choices:
        if choice is not None:
            return choice
    raise NotMeasuredError


def busiest(kernel: Kernel) -> float | None:
    memory = kernel.dram_share if kernel.memory_share is None else kernel.memory_share
    return None if memory is None else max(memory, kernel.compute_share or 0.0)


def while_running(kernel: Kernel, share: float | None) -> float:
    """A share of peak without the fixed cost, which makes a short launch look idler than it is."""
    time = kernel.time_us or 0.0
    return (share or 0.0) * (time / (time - FIXED_US) if time > FIXED_US else 1.0)


def bounded(kernel: Kernel, gain: float, *staying: float | None) -> float:
    """`staying` are the shares of peak of the work that the fix does not remove."""
    floor = max((while_running(kernel, share) for share in staying), default=0.0) / ROOF
    return max(0.0, min(gain, 1 - floor))


def memory_pressure(kernel: Kernel) -> float:
    """The share of the time that goes to memory, by its bandwidth or by waiting. 1 if unknown."""
    if kernel.memory_share is None:
        return 1.0
    waiting = sum(kernel.stalls.get(why, 0.0) for why in ("global memory", "memory queue"))
    return min(1.0, max(kernel.memory_share / ROOF, waiting))


def needed_dram_share(kernel: Kernel, needed_bytes: float | None, waste: float) -> float:
    """The share of DRAM's peak that is left when the kernel asks only for what it needs."""
    share = kernel.dram_share or 0.0
    if needed_bytes is None or not kernel.dram_bytes:
        return share * (1 - waste)
    return share * min(1.0, needed_bytes / kernel.dram_bytes)


def strided_use(use: float | None, sectors: float | None, requests: float | None) -> float | None:
    """A broadcast uses little of its sector too, but a request cannot touch fewer than one."""
    return 1.0 if use and sectors and requests and sectors <= 2 * requests else use


def saving_us(kernel: Kernel, fault: Fault) -> float | None:
    """Of one launch."""
    if fault.gain is None or kernel.time_us is None:
        return None
    return fault.gain * max(0.0, kernel.time_us - FIXED_US)


def is_worth_fixing(kernel: Kernel, fault: Fault) -> bool:
    saving = saving_us(kernel, fault)
    large = fault.gain is None or fault.gain >= LEAST_GAIN
    return large and (saving is None or saving >= LEAST_SAVING_US)


def throughput(kernel: Kernel) -> str:
    """A closing sentence on how far from its roofs the kernel is, or nothing."""
    shares = {"SMs": kernel.compute_share, "DRAM": kernel.dram_share}
    known = [f"{unit} {percent(share)}" for unit, share in shares.items() if share is not None]
    return f" Share of peak: {', '.join(known)}." if known else ""
