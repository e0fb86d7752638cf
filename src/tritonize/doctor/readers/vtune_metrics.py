"""From VTune's metrics, by their labels, to a run. Summaries and tables share the labels."""

import re
from collections.abc import Mapping

from tritonize.doctor.cpu.record import CpuRun

Metrics = Mapping[str, float]
"""By `label_of`. Times are in seconds, and shares in percent."""

# For each field, its labels, best first.
_TIMES = {
    "wall_us": ("elapsed time",),
    "cpu_us": ("cpu time",),
    "spin_us": ("spin time", "spin and overhead time"),
    "barrier_us": ("imbalance or serial spinning",),
}
_COUNTS = {
    "cycles": ("clockticks",),
    "instructions": ("instructions retired",),
    "llc_misses": ("llc miss count",),
}
_SHARES = {
    "retiring": ("retiring",),
    "front_end_bound": ("front-end bound",),
    "bad_speculation": ("bad speculation",),
    "mispredict_bound": ("branch mispredict",),
    "back_end_bound": ("back-end bound",),
    "memory_bound": ("memory bound",),
    "bandwidth_bound": ("dram bandwidth bound",),
    "remote_accesses": ("numa: % of remote accesses", "% of remote accesses"),
    "packed": ("vectorization",),
}
_STALLS = {
    **{level: f"{level.lower()} bound" for level in ("L1", "L2", "L3", "DRAM")},
    "stores": "store bound",
    "the caches": "cache bound",
}
_FLOATING = ("hp flops", "sp flops", "dp flops", "x87 flops")
_WHOLE = {"threads": "total thread count", "logical_cpus": "logical cpu count"}
_USE = ("logical core utilization", "effective logical core utilization")
_OTHERS = ("cpi rate", "fp scalar", "fp vector", *_USE)

COUNTS = {*(label for labels in _COUNTS.values() for label in labels), *_WHOLE.values()}
LABELS = {
    *(label for table in (_TIMES, _SHARES) for labels in table.values() for label in labels),
    *(*COUNTS, *_STALLS.values(), *_FLOATING, *_OTHERS),
}

# Where the OpenMP runtimes of GCC, Intel, LLVM and Microsoft, and pthreads, wait for a team.
_BARRIER = re.compile(r"(?i)(gomp|kmp|vcomp|pthread)\w*barrier|kmp_wait|kmp_flag\w*.*wait")


def label_of(text: str) -> str:
    return re.sub(r"\s*\((%|s|sec)\)$", "", text.strip()).lower()


def is_barrier(function: str) -> bool:
    return bool(_BARRIER.search(function[:200]))


def run_of(name: str, metrics: Metrics) -> CpuRun:
    run = CpuRun(name, "vtune")
    for table, scale in ((_TIMES, 1e6), (_COUNTS, 1.0), (_SHARES, 0.01)):
        for field, labels in table.items():
            value = next((metrics[label] * scale for label in labels if label in metrics), None)
            if value is not None:
                setattr(run, field, min(value, 1.0) if table is _SHARES else value)
    for field, label in _WHOLE.items():
        if label in metrics:
            setattr(run, field, int(metrics[label]))
    use = next((metrics[label] for label in _USE if label in metrics), None)
    if run.cpu_us is None and use and run.wall_us and run.logical_cpus:  # A snapshot.
        run.cpu_us = use / 100 * run.logical_cpus * run.wall_us
    run.stalls = {
        level: min(metrics[label] / 100, 1.0)
        for level, label in _STALLS.items()
        if label in metrics
    }
    if "L1" in run.stalls:
        run.stalls.pop("the caches", None)
    if run.cycles is None and run.instructions and "cpi rate" in metrics:
        run.cycles = run.instructions * metrics["cpi rate"]
    if floating := [metrics[label] for label in _FLOATING if label in metrics]:
        run.floating_point = min(sum(floating) / 100, 1.0)
    elif "fp scalar" in metrics and "fp vector" in metrics:
        both = metrics["fp scalar"] + metrics["fp vector"]
        run.floating_point = min(both / 100, 1.0)
        run.packed = metrics["fp vector"] / both if both else None
    return run
