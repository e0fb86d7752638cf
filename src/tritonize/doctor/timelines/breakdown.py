"""Give every moment of a run to one cause: what the GPU did, or else what it waited for."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tritonize.doctor.timelines.intervals import Cover, cover
from tritonize.doctor.timelines.names import call_kind, work_kind
from tritonize.doctor.timelines.run import Run

FAULTS, COMPUTE, PAGEABLE = "page faults", "kernels", "pageable copies"
UPLOADS, COPIES, COMMUNICATION = "copies to the GPU", "other copies", "exposed communication"
PROFILER, MODULES, LOADER = "profiler overhead", "module loading", "data loading"
ALLOCATION, SYNC, LAUNCH = "allocation", "host syncs", "launch overhead"
QUEUED, HOST, START_UP = "between queued kernels", "other host work", "start-up"

# Where work overlaps, the earlier row gets the time: a copy behind a kernel costs nothing.
_BUSY = {
    FAULTS: ("fault",),
    COMPUTE: ("kernel", "pointwise", "memset"),
    PAGEABLE: ("pageable",),
    UPLOADS: ("upload",),
    COPIES: ("download", "copy"),
    COMMUNICATION: ("communication",),
}
SMALL_COPY_BYTES = 64 << 10
"""Below this a copy's cost is the wait for it, and not its bytes."""
LONGEST_LAUNCH_US = 1000
"""Even a slow host under a profiler gets from one op to the next sooner."""
_QUEUED_GAP_US = 3
_GRAPH_LAUNCH_US = 20
"""What is more than this is the profiler's, which sets up the tracing of each of its kernels."""
_LAUNCHES_TO_RECOVER = 8


@dataclass
class Wait:
    """The host waited for the GPU, and so lost its lead."""

    end: float
    length: float
    cause: str
    call: int
    idle: float = 0.0
    """The GPU's idle time that followed from it."""


@dataclass
class Breakdown:
    time: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By cause, from the start of the steady state."""
    busy: float = 0.0
    covers: dict[str, Cover] = field(default_factory=dict)
    waits: list[Wait] = field(default_factory=list)
    late: Counter[str] = field(default_factory=Counter)
    """How often the GPU waited for a launch, by the kind of call."""

    @property
    def judged(self) -> float:
        """The time that the program would take without a profiler, once it is warm."""
        return sum(time for cause, time in self.time.items() if cause not in (PROFILER, START_UP))


def break_down(run: Run) -> Breakdown:
    result, work = Breakdown(), run.timeline.work
    kinds = defaultdict(list)
    for index in run.all_work:
        kinds[_kind(run, index)].append(index)
    busy = Cover()
    for cause, members in _BUSY.items():
        result.covers[cause] = cover(work, (index for kind in members for index in kinds[kind]))
        busy |= result.covers[cause]
        so_far = busy.within(run.start, run.end)
        result.time[cause], result.busy = so_far - result.busy, so_far
    result.waits = _waits(run)
    host = _host_covers(run, kinds["pageable"])
    result.covers |= {cause: host[cause] for cause in host if cause != PAGEABLE}
    _explain_gaps(run, result, host)
    return result


def _kind(run: Run, index: int) -> str:
    work = run.timeline.work
    kind, size = work_kind(work.name[index]), work.detail[index]
    small = size is not None and size < SMALL_COPY_BYTES
    return "download" if kind == "pageable" and small and "DtoH" in work.name[index] else kind


def _host_covers(run: Run, pageable: list[int]) -> dict[str, Cover]:
    """What the host is known to have been doing. The earlier entry gets a moment that two have."""
    calls, ranges = run.timeline.calls, run.timeline.ranges
    # A loader on a thread that launches nothing is running ahead, and holds up no launch.
    feeding = [i for i in run.ranges["loader"] if not run.threads or ranges.lane[i] in run.threads]
    # The first allocation makes the context too.
    begun = run.timeline.work.start[run.all_work[0]] if run.all_work else run.end
    allocations = (index for index in run.calls["allocate"] if calls.start[index] > begun)
    return {
        PROFILER: cover(run.timeline.overhead),
        MODULES: cover(calls, run.calls["load"]),
        LOADER: cover(ranges, feeding),
        ALLOCATION: cover(calls, allocations),
        PAGEABLE: cover(calls, (run.launch[i] for i in pageable if run.launch[i] >= 0)),
    }


def _waits(run: Run) -> list[Wait]:
    work, calls = run.timeline.work, run.timeline.calls
    if not calls:
        downloads = (index for index in run.work if work.name[index].startswith("Memcpy DtoH"))
        return [Wait(work.end[index], 0.0, SYNC, -1) for index in downloads]
    copies = {run.launch[i]: work.name[i] for i in run.all_work if work.name[i][:6] == "Memcpy"}
    launching = {call for call in run.launch if call >= 0} or run.calls["launch"]
    waits: list[Wait] = []
    previous: dict[str, Wait | None] = {}
    for call in run.judged(calls, calls.in_order({*launching, *run.calls["sync"]})):
        thread, copy = calls.lane[call], copies.get(call, "")
        if run.threads and thread not in run.threads:
            continue
        blocking = call_kind(calls.name[call]) == "copy" and "Async" not in calls.name[call]
        if call_kind(calls.name[call]) == "sync":
            # PyTorch follows a blocking copy with a synchronize: that is one wait.
            if (wait := previous.get(thread)) and calls.start[call] - wait.end < LONGEST_LAUNCH_US:
                wait.end, wait.length = calls.end[call], wait.length + calls.length(call)
                continue
            cause = SYNC
        elif "Pageable" in copy or (blocking and copy and "DtoD" not in copy):
            cause = PAGEABLE if "(Pageable" in copy else SYNC
        else:
            previous[thread] = None
            continue
        waits.append(Wait(calls.end[call], calls.length(call), cause, call))
        previous[thread] = waits[-1]
    return sorted(waits, key=lambda wait: wait.end)


def _explain_gaps(run: Run, result: Breakdown, host: dict[str, Cover]) -> None:
    work, calls, time = run.timeline.work, run.timeline.calls, result.time
    layers, known = [], Cover()
    for cause, stretches in host.items():
        if stretches:
            known |= stretches
            layers.append((cause, known))

    def unexplained(start: float, end: float) -> float:
        given = 0.0
        if known.within(start, end) > 0:
            for cause, layer in layers:
                so_far = layer.within(start, end)
                time[cause], given = time[cause] + so_far - given, so_far
        return max(0.0, end - start - given)

    if not run.work:
        time[HOST] += unexplained(run.start, run.end)
        return
    # Work from the start-up may still be running.
    earlier = (work.end[index] for index in run.all_work if work.start[index] < run.start)
    free = max(run.start, max(earlier, default=run.start))
    waits = result.waits[::-1]
    wait, lead, launches = None, 0.0, 0
    traced, delay = -1, 0.0
    for index in run.work:
        start, call = work.start[index], run.launch[index]
        issued = calls.start[call] if call >= 0 else start
        while waits and waits[-1].end <= issued:
            wait = waits.pop()
            lead, launches = wait.length, 0
        launches += 1
        if index and call == run.launch[index - 1] != traced and _is_graph(run, call):
            traced, delay = call, max(0.0, calls.length(call) - _GRAPH_LAUNCH_US)
        if start > free:
            idle = unexplained(free, start)
            if index == run.all_work[0]:
                cause = START_UP
            elif _was_queued(run, call, free) if call >= 0 else idle <= _QUEUED_GAP_US:
                cause = QUEUED
            else:
                cause = LAUNCH if idle <= LONGEST_LAUNCH_US else HOST
                if cause == LAUNCH and (late := min(idle, delay)):
                    delay, idle = delay - late, idle - late
                    time[PROFILER] += late
                if wait:
                    # Without the wait the host would be that far ahead. And the first launches
                    # after it meet an empty queue, however short it was.
                    recovering = cause == LAUNCH and launches <= _LAUNCHES_TO_RECOVER
                    lost = idle if recovering else min(idle, lead)
                    lead, idle = max(0.0, lead - lost), idle - lost
                    wait.idle += lost
                    time[wait.cause] += lost
                if cause == LAUNCH and idle:
                    result.late["graph" if _is_graph(run, call) else "launch"] += 1
            time[cause] += idle
        free = max(free, work.end[index])


def _was_queued(run: Run, call: int, time: float) -> bool:
    calls = run.timeline.calls
    return (calls.start[call] if _is_graph(run, call) else calls.end[call]) <= time


def _is_graph(run: Run, call: int) -> bool:
    return call >= 0 and call_kind(run.timeline.calls.name[call]) == "graph"
