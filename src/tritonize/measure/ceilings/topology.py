"""What Linux says about this CPU. Elsewhere it has no known caches."""

import platform
import re
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_SUFFIXES = {"K": 1 << 10, "M": 1 << 20}


def model_name() -> str:
    named = re.search(r"model name\s*: (.*)", _text(Path("/proc/cpuinfo")))
    return named[1] if named else platform.processor() or platform.machine()


def available_bytes() -> int | None:
    """The memory that can still be had, within the container's limit."""
    free = re.search(r"MemAvailable:\s*(\d+)", _text(Path("/proc/meminfo")))
    limit = _text(Path("/sys/fs/cgroup/memory.max"))
    known = ([1024 * int(free[1])] if free else []) + ([int(limit)] if limit.isdigit() else [])
    return min(known, default=None)


def cache_sizes(threads: int, cpus: list[int], root: Path = _CPUS) -> dict[str, int]:
    """The bytes that each level of data cache holds for so many threads, nearest first.

    Each thread is taken to have a cache to itself for as long as there are enough. A level that
    holds no more than the one before it is left out.
    """
    instances: dict[int, dict[str, int]] = {}
    for cpu in cpus:
        for folder in root.glob(f"cpu{cpu}/cache/index*"):
            size = re.fullmatch(r"(\d+)([KM])", _text(folder / "size"))
            level, sharers = _text(folder / "level"), _text(folder / "shared_cpu_list")
            if size and level.isdigit() and _text(folder / "type") != "Instruction":
                instances.setdefault(int(level), {})[sharers] = int(size[1]) * _SUFFIXES[size[2]]
    sizes: dict[str, int] = {}
    for number, caches in sorted(instances.items()):
        total = sum(sorted(caches.values(), reverse=True)[:threads])
        if total > max(sizes.values(), default=0):
            sizes[f"L{number}"] = total
    return sizes


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
