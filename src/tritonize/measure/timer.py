"""Time calls on the current GPU and stream, interleaved so that drift hits all of them alike."""

import contextlib
import gc
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import TypeVar

import torch

from tritonize.compat.torch_timing import hold_stream

Name = TypeVar("Name", bound=Hashable)
Thunk = Callable[[], object]

FEWEST_SAMPLES = 5
MOST_SAMPLES = 500
_WARM_UP_SHARE = 0.1
_FLUSH_CACHES = 4  # L2 does not evict strictly by age, so one cache's worth would leave some behind
_LEAST_LEAD_US = 100.0
_MOST_LEAD_US = 20_000.0  # by then the driver's queue of launches is full, and the host waits
_LATE_IN_A_ROW = 3
_BATCH_US = 4000.0  # long enough that the synchronisation at its end costs under 1%
_LONGEST_BATCH = 200


def _nothing() -> None:
    pass


def device_times(
    thunks: Mapping[Name, Thunk], budget: float = 0.25, restore: Thunk = _nothing
) -> dict[Name, list[float]]:
    """The GPU's time for each call, in microseconds, from a cold L2 cache.

    Sampling takes about `budget` seconds for all the thunks together, and more only to reach
    FEWEST_SAMPLES. Before that each thunk is called twice, so it may compile. `restore` runs before
    every call, untimed, to undo what the thunks change. A thunk that waits for the GPU, as
    `.item()` does, leaves it idle until the host goes on, and that time counts.
    """
    flush = _cache_flush()
    watches = {name: _Stopwatch(thunk, restore, flush) for name, thunk in thunks.items()}
    return _interleaved({name: watch.sample for name, watch in watches.items()}, budget)


def wall_times(
    thunks: Mapping[Name, Thunk], budget: float = 0.25, restore: Thunk = _nothing
) -> dict[Name, list[float]]:
    """The wall time a call, in microseconds. A sample is a batch of calls, one after another.

    This is the slower of the host and the GPU, with a warm cache. `restore` runs between batches.
    """

    def batches(thunk: Thunk) -> Callable[[], float]:
        _, alone_us = _rehearse(thunk, restore)
        calls = min(math.ceil(_BATCH_US / alone_us), _LONGEST_BATCH)
        return lambda: _clock(thunk, restore, calls)[1]

    return _interleaved({name: batches(thunk) for name, thunk in thunks.items()}, budget)


def peak_bytes(thunk: Thunk) -> int:
    """The most memory that one call takes from PyTorch's allocator, its result included."""
    with _without_gc():  # garbage that is freed during the call would hide what the call takes
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        thunk()
        return torch.cuda.max_memory_allocated() - before


class _Stopwatch:
    """Times one thunk between two events, which wait in the stream until all is queued.

    An idle GPU would reach the first event at once, then wait for Python to launch the work. So a
    kernel that only spins goes first, and gives the host a lead.
    """

    def __init__(self, thunk: Thunk, restore: Thunk, flush: Thunk) -> None:
        self._thunk, self._restore, self._flush = thunk, restore, flush
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        host_us, _ = _rehearse(thunk, restore)
        self._lead_us = _LEAST_LEAD_US + 1.5 * host_us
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
            self._can_lead, self._lead_us = False, 2 * _LEAST_LEAD_US
        return elapsed_us

    def _attempt(self, lead_us: float) -> tuple[float, bool]:
        """The time between the events, and whether the host had finished before the first."""
        stream = torch.cuda.current_stream()
        self._restore()
        self._flush()
        hold_stream(min(lead_us, _MOST_LEAD_US))
        self._start.record(stream)
        self._thunk()
        self._end.record(stream)
        led = not self._start.query()
        torch.cuda.synchronize()
        return 1000 * self._start.elapsed_time(self._end), led


def _cache_flush() -> Thunk:
    """A call that empties L2 by reading.

    A flush that writes leaves the cache full of dirty lines, and the timed call would pay for
    writing them back.
    """
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    filler = torch.zeros(_FLUSH_CACHES * cache_bytes // 4, dtype=torch.float32, device="cuda")
    filler.sum()  # loads the kernel
    return filler.sum


def _rehearse(thunk: Thunk, restore: Thunk) -> tuple[float, float]:
    """`_clock` for one call, after another that compiles and allocates."""
    _clock(thunk, restore, calls=1)
    return _clock(thunk, restore, calls=1)


def _clock(thunk: Thunk, restore: Thunk, calls: int) -> tuple[float, float]:
    """Microseconds a call until the host is done, and until the GPU is."""
    restore()
    torch.cuda.synchronize()
    began = perf_counter()
    for _ in range(calls):
        thunk()
    queued = perf_counter()
    torch.cuda.synchronize()
    return 1e6 * (queued - began) / calls, 1e6 * (perf_counter() - began) / calls


def _interleaved(
    samplers: Mapping[Name, Callable[[], float]], budget: float
) -> dict[Name, list[float]]:
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    began = perf_counter()
    for count, order in enumerate(_orders(samplers), start=1):
        while perf_counter() - began < _WARM_UP_SHARE * budget:  # an idle GPU has slow clocks
            for name in order:
                samplers[name]()
        for name in order:
            samples[name].append(samplers[name]())
        if count >= FEWEST_SAMPLES and perf_counter() - began >= budget:
            break
    return samples


def _orders(names: Iterable[Name]) -> Iterator[list[Name]]:
    """The order of each round. It changes, so that no contender always follows the same one."""
    order, shuffler = list(names), random.Random(0)
    for _ in range(MOST_SAMPLES if order else 0):
        yield shuffler.sample(order, len(order))


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
