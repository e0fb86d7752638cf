"""The rules that totals can answer. Totals show no gaps and no order, so these say less."""

from collections.abc import Callable, Iterator

from tritonize.doctor.timelines import wording
from tritonize.doctor.timelines.names import call_kind, operation, short, work_kind
from tritonize.doctor.timelines.record import Timeline, Total
from tritonize.doctor.timelines.wording import Found
from tritonize.records.figures import counted, duration

_LAUNCH_US = 5
"""About the least that a launch takes, for a summary that does not say."""
_BLOCKED_LAUNCH_US = 30
"""A longer mean is a wait for room in a full queue, or start-up."""
_PREFETCHED_US = 50
"""A prefetch moves 2 MiB at a time, which takes longer than this; faults move far less."""
_MANY = 100


def _work(timeline: Timeline, *kinds: str) -> list[Total]:
    rows = [row for row in timeline.work_totals if work_kind(row.name) in kinds]
    return [row for row in rows if not row.name.startswith("Memcpy")]


def _calls(timeline: Timeline, *kinds: str) -> list[Total]:
    return [row for row in timeline.call_totals if call_kind(row.name) in kinds]


def _sum(rows: list[Total]) -> Total:
    name = short(max(rows, key=lambda row: row.time_us).name) if rows else ""
    return Total(name, sum(row.count for row in rows), sum(row.time_us for row in rows))


def launch_bound(timeline: Timeline) -> Iterator[Found]:
    kernels = _sum(_work(timeline, "kernel", "pointwise", "communication"))
    launches = _sum(_calls(timeline, "launch"))
    if kernels.count < _MANY:
        return
    if not timeline.call_totals:
        cost: float = _LAUNCH_US * kernels.count
        said = (
            f"A launch takes about {_LAUNCH_US} us, so unless they are in a CUDA graph the GPU "
            "waits for the host; a summary cannot show that gap."
        )
    elif launches.time_us < _BLOCKED_LAUNCH_US * launches.count:
        cost = launches.time_us
        said = f"Launching them took the host {duration(cost)}."
    else:
        return
    if cost > 1.1 * kernels.time_us:
        evidence = (
            f"{counted(kernels.count, 'kernel')} ran for {duration(kernels.time_us)}, a mean of "
            f"{duration(kernels.time_us / kernels.count)}. {said}"
        )
        yield Found("kernel launches", evidence, wording.GRAPH_IT, cost - kernels.time_us)


def host_sync(timeline: Timeline) -> Iterator[Found]:
    syncs, launches = _sum(_calls(timeline, "sync")), _sum(_calls(timeline, "launch", "graph"))
    gpu = _sum(timeline.work_totals).time_us or syncs.time_us
    # Each costs some tens of microseconds, which long kernels would dwarf.
    if syncs.count >= 20 and 0 < launches.count <= 8 * syncs.count and gpu < 200 * syncs.count:
        evidence = (
            f"The host waits for the GPU {syncs.count:,} times in "
            f"{counted(launches.count, 'launch', 'launches')}, so it never gets ahead."
        )
        # What launching costs beyond the kernels' time cannot be hidden until the waits are gone.
        yield Found(syncs.name, evidence, wording.KEEP_ON_GPU, syncs.time_us + launches.time_us)


def unfused(timeline: Timeline) -> Iterator[Found]:
    rows = sorted(_work(timeline, "pointwise"), key=lambda row: -row.time_us)
    small, everything = _sum(rows), _sum(timeline.work_totals)
    names = list(dict.fromkeys(operation(row.name) for row in rows))
    if len(names) >= 3 and small.time_us > 0.3 * everything.time_us:
        yield Found(
            ", ".join(names[:6]),
            f"{counted(small.count, 'elementwise kernel')} and reductions take "
            f"{duration(small.time_us)} of the GPU's {duration(everything.time_us)}. A summary "
            "cannot show which follow each other; the saving assumes that they fuse in pairs.",
            "Record with `tritonize doctor --with torch -- COMMAND`, which names the chains and "
            "writes a problem file for `tritonize optimize`.",
            small.time_us / 2,
        )


def page_faults(timeline: Timeline) -> Iterator[Found]:
    moves, everything = _sum(_work(timeline, "fault")), _sum(timeline.work_totals)
    on_demand = moves.time_us < _PREFETCHED_US * moves.count and not _calls(timeline, "prefetch")
    if on_demand and moves.count >= 16 and moves.time_us > 0.1 * everything.time_us:
        evidence = (
            f"Managed memory moved in {moves.count:,} small pieces, which took "
            f"{duration(moves.time_us)} of the GPU's {duration(everything.time_us)}."
        )
        yield Found("managed memory", evidence, wording.PREFETCH_PAGES, moves.time_us)


def module_loading(timeline: Timeline) -> Iterator[Found]:
    loads, everything = _sum(_calls(timeline, "load")), _sum(timeline.call_totals)
    if loads.time_us > max(1e5, everything.time_us / 2):
        evidence = (
            f"{counted(loads.count, 'load')} of GPU code took {duration(loads.time_us)} of "
            f"{duration(everything.time_us)} in CUDA calls. A summary cannot show whether that was "
            "only at start-up."
        )
        yield Found(loads.name, evidence, wording.WARM_UP, loads.time_us)


SUMMARY_RULES: dict[str, Callable[[Timeline], Iterator[Found]]] = {
    "launch-bound": launch_bound,
    "host-sync": host_sync,
    "unfused": unfused,
    "page-faults": page_faults,
    "module-loading": module_loading,
}
