"""One run of a program on the CPU, whichever tool saw it."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class CpuRun:
    """None means not measured, never zero. Shares run from 0 to 1, and times are microseconds."""

    name: str
    tool: Literal["perf", "vtune"] = "perf"
    wall_us: float | None = None
    cpu_us: float | None = None
    whole_cpu_us: float | None = None
    """Set where this is one function of a run: the CPU time of all of them."""
    hottest: str | None = None
    """The function with the most time."""

    cycles: float | None = None
    instructions: float | None = None
    branches: float | None = None
    branch_misses: float | None = None
    l1_loads: float | None = None
    l1_misses: float | None = None
    llc_accesses: float | None = None
    llc_misses: float | None = None
    counters_missing: bool = False
    """The machine refused to count the CPU's own events."""

    # Shares of the pipeline's slots, from the top-down method.
    retiring: float | None = None
    front_end_bound: float | None = None
    bad_speculation: float | None = None
    mispredict_bound: float | None = None
    back_end_bound: float | None = None
    memory_bound: float | None = None

    stalls: dict[str, float] = field(default_factory=dict)
    """Shares of cycles spent waiting for L1, L2, L3, DRAM or stores. Not parts of the above."""
    bandwidth_bound: float | None = None
    """The share of the wall time in which DRAM was near its peak."""
    remote_accesses: float | None = None

    packed: float | None = None
    """Of the floating-point instructions."""
    floating_point: float | None = None
    """Of all instructions."""

    threads: int | None = None
    logical_cpus: int | None = None
    loads: list[float] = field(default_factory=list)
    """How much each thread or CPU ran."""
    loads_are: Literal["thread times", "thread cycles", "CPU cycles"] = "thread times"
    spin_us: float | None = None
    barrier_us: float | None = None
    """The part of the spinning that waits for other threads to finish."""

    @property
    def ipc(self) -> float | None:
        return ratio(self.instructions, self.cycles)

    @property
    def cpus_used(self) -> float | None:
        return ratio(self.cpu_us, self.wall_us)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
