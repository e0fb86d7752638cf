"""Sets of stretches of time, and what encloses a moment on a thread."""

import heapq
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tritonize.doctor.timelines.record import Spans


class Cover:
    """The union of stretches, which must come in the order of their starts."""

    def __init__(self, stretches: Iterable[tuple[float, float]] = ()) -> None:
        starts, ends = self._starts, self._ends = array("d"), array("d")
        for start, end in stretches:
            if not ends or start > ends[-1]:
                starts.append(start)
                ends.append(end)
            elif end > ends[-1]:
                ends[-1] = end
        self._before = array("d", [0.0])
        for start, end in self:
            self._before.append(self._before[-1] + (end - start))

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self._starts, self._ends, strict=True)

    def __len__(self) -> int:
        return len(self._starts)

    def __or__(self, other: "Cover") -> "Cover":
        return Cover(heapq.merge(self, other)) if self and other else self or other

    def within(self, start: float, end: float) -> float:
        return self._until(end) - self._until(start)

    def shares(self, start: float, end: float, steps: int) -> list[float]:
        step = (end - start) / steps
        sums = [self._until(start + step * index) for index in range(steps + 1)]
        return [min(1.0, max(0.0, round((b - a) / step, 3))) for a, b in pairwise(sums)]

    def _until(self, time: float) -> float:
        count = bisect_right(self._starts, time)
        return self._before[count] - max(0.0, self._ends[count - 1] - time) if count else 0.0


def cover(spans: Spans, indices: Iterable[int] | None = None) -> Cover:
    return Cover(spans.times(spans.in_order(indices)))


class Nest:
    """Spans that lie one inside another on each thread, as calls do."""

    DEEPEST = 64

    def __init__(self, spans: Spans, indices: Iterable[int] | None = None) -> None:
        self._spans = spans
        self._parent = array("q", [-1]) * len(spans)
        self._threads: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for index in range(len(spans)) if indices is None else indices:
            self._threads[spans.lane[index]].append(index)
        for thread, members in self._threads.items():
            # Of two that start together, the longer is outside.
            longest_first = sorted(members, key=spans.end.__getitem__, reverse=True)
            self._threads[thread] = spans.in_order(longest_first)
            stack: list[int] = []
            for index in self._threads[thread]:
                while stack and spans.end[stack[-1]] <= spans.start[index]:
                    stack.pop()
                self._parent[index] = stack[-1] if stack else -1
                stack.append(index)

    def around(self, thread: str, time: float) -> list[int]:
        """Innermost first."""
        members = self._threads.get(thread, ())
        place = bisect_right(members, time, key=self._spans.start.__getitem__)
        index, found = members[place - 1] if place else -1, []
        for _ in range(self.DEEPEST):
            if index < 0:
                break
            if self._spans.end[index] > time:
                found.append(index)
            index = self._parent[index]
        return found
