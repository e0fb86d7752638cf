"""From perf's counts, under the names that each CPU gives them, to a run."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tritonize.doctor.cpu.record import CpuRun, ratio
from tritonize.doctor.readers.perf_lines import Count

_CLOCKS = ("task-clock", "task-clock-msecs", "cpu-clock")
_CYCLES = ("cycles", "cpu-cycles", "cpu_cycles", "cpu_clk_unhalted.thread")
# For each field, its events, best first.
_COUNTS = {
    "cycles": _CYCLES,
    "instructions": ("instructions", "inst_retired.any", "inst_retired"),
    "branches": ("branches", "branch-instructions", "br_inst_retired.all_branches", "br_retired"),
    "branch_misses": ("branch-misses", "br_misp_retired.all_branches", "br_mis_pred_retired"),
    "l1_loads": ("l1-dcache-loads", "l1d_cache"),
    "l1_misses": ("l1-dcache-load-misses", "mem_load_retired.l1_miss", "l1d_cache_refill"),
}
# Misses and accesses go in pairs. Loads come first, since `cache-misses` also counts prefetches.
_LAST_LEVEL = {
    "llc-load-misses": "llc-loads",
    "mem_load_retired.l3_miss": "",
    "cache-misses": "cache-references",
    "ll_cache_miss_rd": "ll_cache_rd",
}
# For each field, its event in slots and its metric.
_TOP_DOWN = {
    "retiring": ("topdown-retiring", "retiring"),
    "bad_speculation": ("topdown-bad-spec", "bad_speculation"),
    "front_end_bound": ("topdown-fe-bound", "frontend_bound"),
    "back_end_bound": ("topdown-be-bound", "backend_bound"),
    "mispredict_bound": ("topdown-br-mispredict", "branch_mispredicts"),
    "memory_bound": ("topdown-mem-bound", "memory_bound"),
}
_STALLS = {"L1": "l1_bound", "L2": "l2_bound", "L3": "l3_bound", "DRAM": "dram_bound"}
# Intel, AMD and Arm: an event for all widths, or else those for each.
_SCALAR = (
    r"fp_arith_inst_retired\.scalar|fp_ops_retired_by_type\.scalar_all|vfp_spec",
    r"fp_arith_inst_retired\.scalar_(single|double)",
)
_PACKED = (
    r"fp_arith_inst_retired\.vector|fp_ops_retired_by_type\.vector_all|ase_spec|sve_inst_spec",
    r"fp_arith_inst_retired\.\d+b_packed_(single|double)",
)
_NAME = re.compile(r"(?:(?P<pmu>\w+)/)?(?P<event>[^/:]+)[/:]*(?P<modes>[a-zA-Z]*)/?")
_KNOWN = {
    *(*_CLOCKS, *_LAST_LEVEL, *_LAST_LEVEL.values(), "slots", "duration_time", "user_time"),
    *("context-switches", "cpu-migrations", "page-faults", "cs", "faults"),
    *(event for events in _COUNTS.values() for event in events),
    *(event for event, _ in _TOP_DOWN.values()),
}

Metrics = dict[str, dict[str, float]]
"""By the kind of core, then by name."""


def is_known(count: Count) -> bool:
    event = _named(count)[1]
    return event in _KNOWN or event.startswith(("fp_arith_", "cycle_activity."))


def run_of(name: str, counts: Sequence[Count], metrics: Metrics, wall_us: float | None) -> CpuRun:
    if any(count.time is not None for count in counts):
        counts = [count for count in counts if count.time is not None]  # Less any summary.
    by_place = _by_place(counts)
    totals = {event: sum(places.values()) for event, places in by_place.items()}
    run = CpuRun(name, wall_us=wall_us or _wall_us(counts, totals))
    for field, events in _COUNTS.items():
        setattr(run, field, _first(totals, events))
    if misses := next((event for event in _LAST_LEVEL if event in totals), None):
        run.llc_misses, run.llc_accesses = totals[misses], totals.get(_LAST_LEVEL[misses])
    run.cpu_us = _first(totals, _CLOCKS)
    run.counters_missing = run.cycles is None and any(
        count.unsupported and _named(count)[1] in _CYCLES for count in counts
    )
    _fill_top_down(run, totals, metrics.get(_main_core(counts)) or metrics.get("") or {})
    scalar, packed = _sum(totals, _SCALAR), _sum(totals, _PACKED)
    if scalar is not None and packed is not None:
        run.packed = ratio(packed, scalar + packed)
        run.floating_point = ratio(scalar + packed, run.instructions) if scalar + packed else 0.0
    _fill_loads(run, by_place)
    return run


def _named(count: Count) -> tuple[str, str, str]:
    """`cpu_core/cycles/u` and `cycles:u` each have a kind of core, an event and modes."""
    match = _NAME.fullmatch(count.event)
    if not match:
        return "", count.event, ""
    return match["pmu"] or "", match["event"].lower(), match["modes"]


def _value(count: Count, event: str) -> float:
    """Times become microseconds. With no unit, old clocks are in ms, and new ones in whole ns."""
    value = count.value or 0.0
    if event not in _CLOCKS and not event.endswith("_time"):
        return value
    in_ms = count.unit == "msec" or (not count.unit and not value.is_integer())
    return value * 1e3 if in_ms else value / 1e3


def _by_place(counts: Iterable[Count]) -> dict[str, dict[str, float]]:
    """Each event's total for each CPU or thread, over intervals, modes and kinds of core."""
    cells: dict[tuple[str, str, float | None], dict[str, dict[str, Count]]] = {}
    for count in counts:
        pmu, event, modes = _named(count)
        if count.value is not None:
            cell = cells.setdefault((event, count.where, count.time), {})
            level = "".join(mode for mode in "uk" if mode in modes)
            cell.setdefault("" if level == "uk" else level, {}).setdefault(pmu, count)
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (event, where, _), levels in cells.items():
        for cores in [levels[""]] if "" in levels else levels.values():
            # On a hybrid CPU each kind's count is scaled up as if the program had run only there.
            running = min(1.0, sum(count.running for count in cores.values()))
            for count in cores.values():
                weight = count.running / running if running else 1 / len(cores)
                totals[event][where] += _value(count, event) * weight
    return totals


def _main_core(counts: Iterable[Count]) -> str:
    cycles: dict[str, float] = defaultdict(float)
    for count in counts:
        pmu, event, _ = _named(count)
        if event in _CYCLES:
            cycles[pmu] += (count.value or 0) * count.running
    return max(cycles, key=lambda pmu: cycles[pmu], default="cpu_core")


def _wall_us(counts: Sequence[Count], totals: dict[str, float]) -> float | None:
    if last := max((count.time or 0 for count in counts), default=0):
        return last * 1e6
    if "duration_time" in totals:
        return totals["duration_time"]
    clocks = [count for count in counts if count.value and (count.cpus_used or 0) >= 0.01]
    busiest = max(clocks, key=lambda count: count.cpus_used or 0, default=None)
    return ratio(_value(busiest, _named(busiest)[1]), busiest.cpus_used) if busiest else None


def _fill_top_down(run: CpuRun, totals: dict[str, float], metrics: dict[str, float]) -> None:
    first_level = [totals.get(event) for event, _ in list(_TOP_DOWN.values())[:4]]
    slots = totals.get("slots") if None in first_level else sum(filter(None, first_level))
    for field, (event, metric) in _TOP_DOWN.items():
        share = metrics.get(metric, ratio(totals.get(event), slots))
        setattr(run, field, share if share is None or share <= 1 else None)
    run.stalls = {level: metrics[name] for level, name in _STALLS.items() if name in metrics}
    if on_dram := ratio(totals.get("cycle_activity.stalls_l3_miss"), run.cycles):
        run.stalls.setdefault("DRAM", min(on_dram, 1.0))


def _fill_loads(run: CpuRun, by_place: dict[str, dict[str, float]]) -> None:
    clock = next((by_place[event] for event in _CLOCKS if event in by_place), {})
    cycles = next((by_place[event] for event in _CYCLES if event in by_place), {})
    places = [place for place in clock or cycles if place]
    if not places:
        return
    if not all(re.fullmatch(r"CPU\d+|[SN]\d+(-[A-Z]+\d+)*", place) for place in places):
        run.threads = len(places)
        run.loads = list((clock or cycles).values())
        run.loads_are = "thread times" if clock else "thread cycles"
    elif all("C" in place for place in places):
        # A CPU's clock runs whether it works or not, so only its cycles say how busy it was.
        run.loads, run.loads_are = list(cycles.values()), "CPU cycles"


def _first(totals: dict[str, float], events: Iterable[str]) -> float | None:
    return next((totals[event] for event in events if event in totals), None)


def _sum(totals: dict[str, float], patterns: Iterable[str]) -> float | None:
    for pattern in patterns:
        if found := [value for event, value in totals.items() if re.fullmatch(pattern, event)]:
            return sum(found)
    return None
