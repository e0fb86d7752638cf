"""A timeline, indexed: who launched what and from where, and when its steady state begins."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from tritonize.doctor.timelines.intervals import Nest, cover
from tritonize.doctor.timelines.names import call_kind, range_kind, work_kind
from tritonize.doctor.timelines.record import NO_LINK, Spans, Timeline

# Start-up is set aside only where it would distort the picture.
_SLOWER = 2
_LEAST_START_UP_US = 5000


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
        self.end = max(work.end) if work else max(max(s.end) for s in spans)
        self.start = self._steady_start()
        """Of the part that is judged."""
        self.work = self.since_start(work, self.all_work)

    def since_start(self, spans: Spans, ordered: Sequence[int]) -> Sequence[int]:
        return ordered[bisect_left(ordered, self.start, key=spans.start.__getitem__) :]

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

    def _steady_start(self) -> float:
        """The end of a first part that allocates memory and is much slower than the rest."""
        work, calls = self.timeline.work, self.timeline.calls
        if any(work_kind(name) == "fault" for name in set(work.name)):
            return self.first  # First touches are the very thing that a prefetch cures.
        kernels = [i for i in self.all_work if not work.name[i].startswith(("Memcpy", "Memset"))]
        settled = _settled([work.name[index] for index in kernels])
        if not settled:
            return self.first
        cut = work.end[kernels[settled - 1]]
        allocations = self.calls["allocate"]
        if calls and not (allocations and calls.start[allocations[0]] < cut):
            return self.first
        head = cut - self.first - cover(self.timeline.overhead).within(self.first, cut)
        expected = (self.end - cut) * settled / (len(kernels) - settled)
        if head < max(_SLOWER * expected, _LEAST_START_UP_US):
            return self.first
        marks = [self.timeline.ranges.start[index] for index in self.ranges["step"]]
        later = [mark for mark in marks if cut <= mark < work.start[kernels[-1]]]
        return later[0] if later else cut


def _settled(names: list[str]) -> int:
    """How many launches come before the program repeats itself; 0 if it never does.

    Initialisation and autotuning launch kernels that never return, and a first step launches each
    of its kernels for the first time. So the loop is the stretch with the most kinds of kernel in
    which none appears for the first or for the last time.
    """
    last = {name: place for place, name in enumerate(names)}
    first = {names[place]: place for place in reversed(range(len(names)))}
    changes = sorted({*first.values(), *last.values()})
    stretches = [(len(set(names[a + 1 : b])), b - a, a + 1) for a, b in pairwise(changes)]
    kinds, _, start = max(stretches, default=(0, 0, 0))
    returning = sum(place >= start for place in last.values())
    return start if kinds and 3 * returning >= len(last) else 0


def _by_kind(spans: Spans, kind_of: Callable[[str], str]) -> dict[str, list[int]]:
    kinds = defaultdict(list)
    for index in spans.in_order(i for i, name in enumerate(spans.name) if kind_of(name)):
        kinds[kind_of(spans.name[index])].append(index)
    return kinds
