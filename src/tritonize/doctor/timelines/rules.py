"""The rules for a timeline. Each claims only its own part of the breakdown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import median

from tritonize.doctor.timelines import breakdown as causes
from tritonize.doctor.timelines import wording
from tritonize.doctor.timelines.breakdown import SMALL_COPY_BYTES, Breakdown, Wait
from tritonize.doctor.timelines.names import MIGRATION, short, work_kind
from tritonize.doctor.timelines.run import Run
from tritonize.doctor.timelines.unfused import unfused
from tritonize.doctor.timelines.wording import Found
from tritonize.records.figures import byte_size, counted, duration

LEAST_SHARE = 0.10
_LEAST_US = 100
_LEAST_LATE_LAUNCHES = 16
_LEAST_LOADING_US = 5000
_SLOW_START_US = 1e6
_START_SOONER = (
    "Check that CUDA_MODULE_LOADING is not EAGER, and that the libraries hold cubins for this GPU, "
    "so that the driver compiles no PTX."
)
_SECOND_STREAM = (
    "Copy the next batch on a second stream while this one computes: `with torch.cuda.stream(side):"
    " batch = batch.to(device, non_blocking=True)`, then `wait_stream(side)` and `record_stream` "
    "before using it."
)
_PIN = "`DataLoader(pin_memory=True)`, with `.to(device, non_blocking=True)`"
_WITHOUT_SYNC = {
    "aten::nonzero": "The size of this result depends on the data, so the host must wait for it. "
    "Keep shapes fixed: use `torch.where` or `masked_fill` instead of indexing with a mask.",
    "Synchronize": "Remove the synchronize from the loop: a stream already runs its work in order. "
    "Order two streams with events, and time with CUDA events.",
}


def _matters(time: float, parts: Breakdown) -> bool:
    return time >= max(_LEAST_US, LEAST_SHARE * parts.judged)


def _of(time: float, parts: Breakdown) -> str:
    return f"{duration(time)} of {duration(parts.judged)}"


def _work(run: Run, *kinds: str) -> list[int]:
    return [index for index in run.work if work_kind(run.timeline.work.name[index]) in kinds]


def _longest(run: Run, indices: list[int]) -> tuple[str, int]:
    """The name that has the most time, and the call behind its longest piece of work."""
    work = run.timeline.work
    times: dict[str, float] = defaultdict(float)
    for index in indices:
        times[work.name[index]] += work.length(index)
    name = max(times, key=times.__getitem__)
    return short(name), run.launch[max(indices, key=work.length)]


def launch_bound(run: Run, parts: Breakdown) -> Iterator[Found]:
    idle, work = parts.time[causes.LAUNCH], run.timeline.work
    if not _matters(idle, parts) or parts.late.total() < _LEAST_LATE_LAUNCHES:
        return
    kernels = _work(run, "kernel", "pointwise", "communication") or run.work
    advice = wording.GRAPH_IT
    graphs = set(run.calls["graph"])
    graphed = sum(work.length(index) for index in run.work if run.launch[index] in graphs)
    if parts.late["graph"] > parts.late["launch"] or graphed > 0.8 * parts.busy:
        advice = "The graphs are shorter than the host's work between them. Capture more in each."
    elif any(wait.cause == causes.SYNC and wait.idle for wait in parts.waits):
        advice += " A graph cannot hold a synchronisation, so leave those outside it."
    pace = ""
    if run.steps:
        pace = f" Compare the {duration(parts.judged / run.steps)} a step here with a plain run."
    yield Found(
        "kernel launches",
        f"{counted(len(kernels), 'kernel')} with a median of "
        f"{duration(median(map(work.length, kernels)))} keep the GPU busy for "
        f"{_of(parts.busy, parts)}. It waits {duration(idle)} for the host to launch the next one. "
        f"That is an upper bound, since a profiler slows the host.{pace}",
        advice,
        idle,
    )


def host_sync(run: Run, parts: Breakdown) -> Iterator[Found]:
    idle = parts.time[causes.SYNC]
    waits = [wait for wait in parts.waits if wait.cause == causes.SYNC]
    if not _matters(idle, parts) or sum(wait.idle > 0 for wait in waits) < 2:
        return
    groups = defaultdict(list)
    for wait in waits:
        groups[_waiter(run, wait)].append(wait)
    name, group = max(groups.items(), key=lambda item: sum(wait.idle for wait in item[1]))
    others = sum(wait.idle > 0 for wait in waits) - sum(wait.idle > 0 for wait in group)
    places: Counter[str | None] = Counter()
    for wait in group:
        places[run.location(wait.call)] += round(wait.idle)
    inner = [run.timeline.ops.name[op] for op in run.ops_around(group[0].call)] or [name]
    cures = (cure for key, cure in _WITHOUT_SYNC.items() if any(op.endswith(key) for op in inner))
    shown = ".item()" if name == "aten::item" else name
    yield Found(
        name,
        f"{counted(len(group), 'call')} of `{shown}`"
        + (f" and {counted(others, 'other wait')}" if others else "")
        + " stop the host until the GPU has finished. The GPU then idles for "
        f"{_of(idle, parts)} while its queue fills again.",
        next(cures, wording.KEEP_ON_GPU),
        idle,
        places.most_common(1)[0][0],
    )


def _waiter(run: Run, wait: Wait) -> str:
    """The op as the user wrote it, or else the call."""
    if wait.call < 0:
        return "Memcpy DtoH"
    names = [run.timeline.ops.name[op] for op in run.ops_around(wait.call)]
    outermost = next((name for name in reversed(names) if name.startswith("aten::")), None)
    return short(outermost or run.timeline.calls.name[wait.call])


def pageable_copy(run: Run, parts: Breakdown) -> Iterator[Found]:
    lost, work = parts.time[causes.PAGEABLE], run.timeline.work
    copies = _work(run, "pageable")
    if not copies or not _matters(lost, parts):
        return
    name, call = _longest(run, copies)
    moved, copying = sum(work.detail[i] or 0 for i in copies), sum(map(work.length, copies))
    rate = f" ({byte_size(moved)} at {moved / copying / 1e3:.3g} GB/s)" if moved and copying else ""
    if 0 < moved < SMALL_COPY_BYTES * len(copies):
        advice = (
            "These copies are small, so their cost is the wait. Make constants on the GPU once, "
            "outside the loop; send the rest together, from pinned memory with `non_blocking=True`."
        )
    elif "DtoH" in name:
        advice = (
            "Copy into a pinned buffer that is allocated once (`torch.empty(..., pin_memory=True)`,"
            " or cudaMallocHost) with `non_blocking=True`, and wait only when the data is needed."
        )
    else:
        advice = (
            f"Pin the host memory: {_PIN}; a buffer from `pin_memory()` that is reused; or "
            "cudaMallocHost. Then the copy can overlap with kernels on a second stream. Data that "
            "does not change should stay on the GPU."
        )
    yield Found(
        name,
        f"{counted(len(copies), 'copy', 'copies')} through pageable memory took "
        f"{duration(copying)}{rate}. With the waits around them, they keep kernels off the GPU "
        f"for {_of(lost, parts)}.",
        advice,
        lost,
        run.location(call),
    )


def data_loading(run: Run, parts: Breakdown) -> Iterator[Found]:
    ranges, idle = run.timeline.ranges, parts.time[causes.LOADER]
    batches = [index for index in run.ranges["loader"] if ranges.end[index] > run.start]
    uploads = _work(run, "upload")
    # A copy can hide only behind as much computing as there is.
    exposed = min(parts.time[causes.UPLOADS], parts.time[causes.COMPUTE]) * (len(uploads) > 2)
    if not _matters(idle + exposed, parts):
        return
    if exposed > idle or not batches:
        name, call = _longest(run, uploads) if uploads else ("Memcpy HtoD", -1)
        evidence = (
            f"{counted(len(uploads), 'copy', 'copies')} to the GPU run while no kernel does, for "
            f"{_of(parts.time[causes.UPLOADS], parts)}."
        )
        pin = "" if "Pinned" in name else " The batch must be in pinned memory."
        yield Found(name, evidence, _SECOND_STREAM + pin, idle + exposed, run.location(call))
        return
    name = ranges.name[max(batches, key=ranges.length)][:120]
    if "SingleProcess" in name:
        advice = (
            "Batches are made in the training process. Give the DataLoader workers: "
            "`num_workers=4` or more, with `persistent_workers=True`."
        )
    elif "MultiProcessing" in name:
        advice = (
            "The workers do not keep up. Raise `num_workers` while cores are free, set "
            "`persistent_workers=True`, and make a sample cheaper: decode once, or augment on the "
            "GPU."
        )
    else:
        advice = "Make batches ahead in other processes, as `DataLoader(num_workers=4)` does."
    pageable = any("HtoD" in run.timeline.work.name[i] for i in _work(run, "pageable"))
    if pageable:
        advice += f" Batches arrive in pageable memory: use {_PIN}."
    if exposed + pageable * parts.time[causes.PAGEABLE] > 0.01 * parts.judged:
        advice += f" {_SECOND_STREAM}"
    waiter = "The GPU idles" if run.work else "The program waits"
    yield Found(
        name,
        f"{waiter} for {_of(idle, parts)} while the host fetches "
        f"{counted(len(batches), 'batch', 'batches')}, at a median of "
        f"{duration(median(map(ranges.length, batches)))} each.",
        advice,
        idle + exposed,
    )


def exposed_communication(run: Run, parts: Breakdown) -> Iterator[Found]:
    exposed, collectives = parts.time[causes.COMMUNICATION], _work(run, "communication")
    if not collectives or not _matters(exposed, parts):
        return
    name, call = _longest(run, collectives)
    total = parts.covers[causes.COMMUNICATION].within(run.start, run.end)
    yield Found(
        name,
        f"{counted(len(collectives), 'collective')} ran for {duration(total)}, and for "
        f"{_of(exposed, parts)} nothing else did. That includes waiting for other ranks.",
        "Compare the ranks first: the one with the shortest collectives is the one that the others "
        "wait for. Then overlap: `async_op=True` with a late `wait()`, DDP's `bucket_cap_mb`, or "
        "FSDP's prefetching. Send less: `no_sync()` while accumulating, or a bf16 gradient hook.",
        exposed,
        run.location(call),
    )


def page_faults(run: Run, parts: Breakdown) -> Iterator[Found]:
    lost, work = parts.time[causes.FAULTS], run.timeline.work
    if not _matters(lost, parts):
        return
    moves = [index for index in _work(run, "fault") if work.name[index].startswith(MIGRATION)]
    faults = parts.covers[causes.FAULTS]
    stalled: dict[str, float] = defaultdict(float)
    for index in _work(run, "kernel", "pointwise"):
        stalled[work.name[index]] += faults.within(work.start[index], work.end[index])
    name = max(stalled, key=stalled.__getitem__) if any(stalled.values()) else "managed memory"
    evidence = f"Faults on managed memory take {_of(lost, parts)}."
    if moved := sum(work.detail[index] or 0 for index in moves):
        evidence += f" {byte_size(moved)} moved on demand, in {counted(len(moves), 'piece')}."
    yield Found(short(name), evidence, wording.PREFETCH_PAGES, lost)


def module_loading(run: Run, parts: Breakdown) -> Iterator[Found]:
    idle, calls = parts.time[causes.MODULES], run.timeline.calls
    loads = run.judged(calls, run.calls["load"])
    if not loads or idle < _LEAST_LOADING_US or not _matters(idle, parts):
        early = parts.covers[causes.MODULES].within(run.first, run.start)
        if early > _SLOW_START_US:
            name = short(calls.name[max(run.calls["load"], key=calls.length)])
            evidence = f"Loading GPU code takes {duration(early)}, but only once, at start-up."
            yield Found(name, evidence, _START_SOONER, None)
        return
    longest = max(loads, key=calls.length)
    yield Found(
        short(calls.name[longest]),
        f"The GPU idles for {_of(idle, parts)} during {counted(len(loads), 'load')} of GPU code; "
        f"the longest takes {duration(calls.length(longest))}.",
        wording.WARM_UP,
        idle,
        run.location(longest),
    )


RULES: dict[str, Callable[[Run, Breakdown], Iterator[Found]]] = {
    "launch-bound": launch_bound,
    "host-sync": host_sync,
    "pageable-copy": pageable_copy,
    "data-loading": data_loading,
    "unfused": unfused,
    "exposed-communication": exposed_communication,
    "page-faults": page_faults,
    "module-loading": module_loading,
}
