"""Time calls on the current GPU and stream, or on the CPU."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch

from tritonize.collector import without_gc
from tritonize.compat.torch_timing import cpu_allocations, hold_stream
from tritonize.measure.sampling import Name, interleaved

Thunk = Callable[[], object]

_FLUSH_CACHES = 4  # L2 does not evict strictly by age, so one cache's worth would leave some behind
_LEAST_LEAD_US = 100.0
_MOST_LEAD_US = 20_000.0  # by then the driver's queue of launches is full, and the host waits
_LATE_IN_A_ROW = 3
_MOST_EVENTS_US = 5.0  # two events with nothing between are further apart only if disturbed
_TICK_US = 0.032  # of the GPU's clock
_BATCH_US = 4000.0  # long enough that the synchronisation at its end costs under 1%
_LONGEST_BATCH = 200


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Call:
    """A thunk, with what is done around it and not timed."""

    thunk: Thunk
    before: Thunk = _nothing
    after: Callable[[object], None] = _nothing
    """Gets the result of a single call. What it queues runs as soon as the clock has stopped."""


def device_times(
    calls: Mapping[Name, Thunk | Call], budget: float = 0.25, dirty_bytes: int = 0
) -> dict[Name, list[float]]:
    """The GPU's time for each call, in microseconds, from a cold L2 cache.

    Each thunk is called twice before sampling, so it may compile. One that waits for the GPU, as
    `.item()` does, leaves it idle until the host goes on, and that time counts. See `dirty_bytes`.
    """
    flush = _cache_flush(dirty_bytes)
    empty = _Stopwatch(Call(_nothing), flush)
    events_us = min(statistics.median(empty.sample() for _ in range(7)), _MOST_EVENTS_US)
    watches = {name: _Stopwatch(call, flush).sample for name, call in _as_calls(calls).items()}
    return {
        name: [max(sample - events_us, _TICK_US) for sample in samples]
        for name, samples in interleaved(watches, budget).items()
    }


def dirty_bytes(read: int, written: int) -> int:
    """How much of what a call writes is still in L2 when it ends.

    The call does not wait for those lines, but in a row of calls it pays for the last one's. So
    it is timed from a cache that holds as many.
    """
    return min(written, _cache_bytes() * written // max(read + written, 1))


def cpu_times(calls: Mapping[Name, Thunk | Call], budget: float = 0.25) -> dict[Name, list[float]]:
    """The time of single calls on the CPU, in microseconds, with whatever the caches hold."""

    def sample(call: Call) -> float:
        call.before()
        began = perf_counter()
        result = call.thunk()
        ended = perf_counter()
        call.after(result)
        return 1e6 * (ended - began)

    return interleaved(
        {name: functools.partial(sample, call) for name, call in _as_calls(calls).items()}, budget
    )


def wall_times(calls: Mapping[Name, Thunk | Call], budget: float = 0.25) -> dict[Name, list[float]]:
    """The wall time a call, in microseconds. A sample is a batch of calls, one after another.

    This is the slower of the host and the GPU, with a warm cache. `before` runs between batches.
    """

    def batches(call: Call) -> Callable[[], float]:
        _, least_us = _rehearse(call)

        def batch() -> float:
            # Fewer calls share the start and the end of a short batch, so each seems slower. The
            # length follows the best time so far, which a stall of the host does not change.
            nonlocal least_us
            _, wall_us = clock(call, min(math.ceil(_BATCH_US / least_us), _LONGEST_BATCH))
            least_us = min(least_us, wall_us)
            return wall_us

        return batch

    return interleaved({name: batches(call) for name, call in _as_calls(calls).items()}, budget)


def clock(call: Call, count: int = 1) -> tuple[float, float]:
    """Microseconds a call until the host is done, and until every stream of the GPU is."""
    call.before()
    synchronize()
    began = perf_counter()
    for _ in range(count):
        call.thunk()
    queued = perf_counter()
    synchronize()
    return 1e6 * (queued - began) / count, 1e6 * (perf_counter() - began) / count


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def peak_bytes(thunk: Thunk, device: str = "cuda") -> int:
    """The most memory that one call takes from PyTorch's allocator, its result included."""
    with without_gc():  # garbage that is freed during the call would hide what the call takes
        if device == "cpu":
            return max(cpu_allocations(thunk), default=0)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        thunk()
        return torch.cuda.max_memory_allocated() - before


class _Stopwatch:
    """Times one call between two events, which wait in the stream until all is queued.

    An idle GPU would reach the first event at once, then wait for Python to launch the work. So a
    kernel that only spins goes first, and gives the host a lead. `before` is queued behind it:
    work on a stream that does not wait for this one then starts too early, and gets old inputs.
    """

    def __init__(self, call: Call, flush: Thunk) -> None:
        self._call, self._flush = call, flush
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._before_us, _ = _rehearse(Call(call.before))
        self._lead_us = _LEAST_LEAD_US + 1.5 * (self._before_us + _rehearse(call)[0])
        self._can_lead = True
        self._has_led = False

    def sample(self) -> float:
        lead_us = self._lead_us
        for _ in range(_LATE_IN_A_ROW if self._can_lead else 1):
            elapsed_us, led = self._attempt(lead_us)
            if led:
                self._has_led = True
                return elapsed_us
            lead_us *= 2
        if not self._has_led:
            # No lead is long enough for a thunk that itself waits for the GPU.
            self._can_lead, self._lead_us = False, 2 * _LEAST_LEAD_US + 1.5 * self._before_us
        return elapsed_us

    def _attempt(self, lead_us: float) -> tuple[float, bool]:
        """The time between the events, and whether the host had finished before the first."""
        stream = torch.cuda.current_stream()
        hold_stream(min(lead_us, _MOST_LEAD_US))
        self._call.before()
        self._flush()
        self._start.record(stream)
        result = self._call.thunk()
        self._end.record(stream)
        led = not self._start.query()
        self._call.after(result)
        torch.cuda.synchronize()
        return 1000 * self._start.elapsed_time(self._end), led


def _cache_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size


def _cache_flush(dirty_bytes: int) -> Thunk:
    """A call that empties L2 by reading, then leaves this many bytes in it to be written back."""
    filler = torch.zeros(_FLUSH_CACHES * _cache_bytes() // 4, dtype=torch.float32, device="cuda")
    dirty = filler[: dirty_bytes // 4]

    def flush() -> None:
        filler.sum()
        dirty.zero_()

    flush()  # loads the kernels
    return flush


def _as_calls(calls: Mapping[Name, Thunk | Call]) -> dict[Name, Call]:
    return {name: call if isinstance(call, Call) else Call(call) for name, call in calls.items()}


def _rehearse(call: Call) -> tuple[float, float]:
    """`clock` for one call, after another that compiles and allocates."""
    clock(call)
    return clock(call)
