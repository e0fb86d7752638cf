"""A timeline, indexed: who launched what and from where, and when its steady state begins."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from tritonize.doctor.timelines.intervals import Nest, cover
from tritonize.doctor.timelines.names import call_kind, range_kind, work_kind
from tritonize.doctor.timelines.record import NO_LINK, Spans, Timeline

# Start-up is set aside only where it would distort the picture.
_SLOWER = 2
_NOTICEABLE = 0.05
_LEAST_START_UP_US = 5000
_CLOSING_KERNELS = 32
"""A few new kernels after the loop report its result, and load modules as a start-up does."""


class Run:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        work, calls = timeline.work, timeline.calls
        self.all_work = work.in_order()
        by_link = {link: index for index, link in enumerate(calls.link) if link != NO_LINK}
        self.launch = array("q", (by_link.get(link, -1) for link in work.link))
        """The call behind each piece of work, or -1."""
        self.threads = {calls.lane[call] for call in self.launch if call >= 0}
        self.calls = _by_kind(calls, call_kind)
        self.ranges = _by_kind(timeline.ranges, range_kind)

        spans = [s for s in (work, calls, timeline.ops, timeline.ranges) if s]
        self.first = min(min(s.start) for s in spans)
        # What follows the last work, such as a closing synchronize, keeps no GPU waiting.
        self.last = max(work.end) if work else max(max(s.end) for s in spans)
        self.start, self.end = self._steady_state() or (self.first, self.last)
        """Of the part that is judged."""
        self.work = self.judged(work, self.all_work)

    def judged(self, spans: Spans, ordered: Sequence[int]) -> Sequence[int]:
        key = spans.start.__getitem__
        first = bisect_left(ordered, self.start, key=key)
        return ordered[first : bisect_right(ordered, self.end, key=key)]

    @cached_property
    def steps(self) -> int | None:
        marks = self.ranges["step"] or self.ranges["optimizer"]
        ranges = self.timeline.ranges
        starts = [ranges.start[mark] for mark in marks if ranges.end[mark] > self.start]
        return sum(start < self.end for start in starts) or None

    @cached_property
    def _ops(self) -> Nest:
        return Nest(self.timeline.ops)

    @cached_property
    def _frames(self) -> Nest:
        return Nest(self.timeline.frames)

    def ops_around(self, call: int) -> list[int]:
        """Innermost first."""
        calls = self.timeline.calls
        return self._ops.around(calls.lane[call], calls.start[call]) if call >= 0 else []

    def location(self, call: int) -> str | None:
        calls = self.timeline.calls
        frames = self._frames.around(calls.lane[call], calls.start[call]) if call >= 0 else []
        return self.timeline.frames.name[frames[0]] if frames else None

    def _steady_state(self) -> tuple[float, float] | None:
        """The program's loop, if a start-up that allocates memory and is slow comes before it."""
        work, calls, ranges = self.timeline.work, self.timeline.calls, self.timeline.ranges
        if any(work_kind(name) == "fault" for name in set(work.name)):
            return None  # First touches are the very thing that a prefetch cures.
        kernels = [i for i in self.all_work if not work.name[i].startswith(("Memcpy", "Memset"))]
        settled, finished = _loop([work.name[index] for index in kernels])
        if not settled:
            return None
        start, end = work.end[kernels[settled - 1]], self.last
        if len(kernels) - _CLOSING_KERNELS <= finished < len(kernels):
            end = work.end[kernels[finished - 1]]
        allocations = self.calls["allocate"]
        if start >= end or (calls and not (allocations and calls.start[allocations[0]] < start)):
            return None
        head = start - self.first - cover(self.timeline.overhead).within(self.first, start)
        expected = (end - start) * settled / (finished - settled)
        once = cover(calls, allocations + self.calls["load"]).within(self.first, start)
        slow = head > _SLOWER * expected or once > _NOTICEABLE * (end - self.first)
        if head < _LEAST_START_UP_US or not slow:
            return None
        marks = (ranges.start[index] for index in self.ranges["step"])
        final = work.start[kernels[finished - 1]]
        return next((mark for mark in marks if start <= mark < final), start), end


def _loop(names: list[str]) -> tuple[int, int]:
    """The launches at which the program starts and stops repeating itself; zeros if it never does.

    Initialisation and autotuning launch kernels that never return, and a first step launches each
    of its kernels for the first time. So the loop is the stretch with the most kinds of kernel in
    which none appears for the first or for the last time; above all one that lasts to the end.
    """
    last = {name: place for place, name in enumerate(names)}
    first = {names[place]: place for place in reversed(range(len(names)))}
    changes = sorted({*first.values(), *last.values()})
    stretches = []
    for before, after in pairwise(changes):
        if kinds := set(names[before + 1 : after]):
            length, finished = after - before - 1, max(map(last.__getitem__, kinds)) + 1
            lasting = finished >= len(names) - _CLOSING_KERNELS and 10 * length >= len(names)
            stretches.append((lasting, len(kinds), length, before + 1, finished))
    _, _, length, start, finished = max(stretches, default=(False, 0, 0, 0, 0))
    returning = sum(place >= start for place in last.values())
    return (start, finished) if 3 * returning >= len(last) or 3 * length >= len(names) else (0, 0)


def _by_kind(spans: Spans, kind_of: Callable[[str], str]) -> dict[str, list[int]]:
    kinds = defaultdict(list)
    for index in spans.in_order(i for i, name in enumerate(spans.name) if kind_of(name)):
        kinds[kind_of(spans.name[index])].append(index)
    return kinds
