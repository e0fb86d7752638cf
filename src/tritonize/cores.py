"""How many CPUs this process may use."""

import contextlib
import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_PLENTY = 8


def usable_cpus() -> list[int]:
    """The numbers of those that it may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    """How many it can keep busy. A container sees all of the host's, whatever its quota."""
    cores = len(usable_cpus())
    with contextlib.suppress(OSError, ValueError):  # Without a quota, the file says "max".
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(cores, 1)


def has_spare_cores() -> bool:
    """So many that work done ahead of need does not hold up the rest."""
    return core_count() >= _PLENTY
