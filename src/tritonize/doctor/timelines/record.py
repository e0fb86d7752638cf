"""What the host and the GPU did, and when, whichever tool saw it. Times are in microseconds."""

import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

NO_LINK = -1
_LONGEST_NAME = 2000
_LATEST, _LONGEST = 1e17, 1e13


@dataclass(frozen=True)
class Total:
    """A row of a summary."""

    name: str
    count: int
    time_us: float


class Spans:
    """Events in columns, since a trace has millions: 48 bytes each, and every name once."""

    def __init__(self) -> None:
        self.start, self.end = array("d"), array("d")
        self.name: list[str] = []
        self.lane: list[str] = []
        self.link = array("q")
        self.detail: list[Any] = []

    def __len__(self) -> int:
        return len(self.start)

    def add(
        self,
        start: float,
        length: float,
        name: str,
        lane: object = "",
        link: object = NO_LINK,
        detail: object = None,
    ) -> None:
        """Raises TypeError or ValueError for what is no event, and then keeps nothing of it."""
        if not (-_LATEST < start < _LATEST and 0 <= length < _LONGEST):
            raise ValueError("no time")
        self.name.append(sys.intern(name[:_LONGEST_NAME]))
        self.start.append(start)
        self.end.append(start + length)
        self.lane.append(sys.intern(str(lane)))
        self.link.append(link if type(link) is int and 0 <= link < 1 << 63 else NO_LINK)
        self.detail.append(detail)

    def length(self, index: int) -> float:
        return self.end[index] - self.start[index]

    def times(self, indices: Iterable[int]) -> Iterator[tuple[float, float]]:
        return ((self.start[index], self.end[index]) for index in indices)

    def totals(self) -> list[Total]:
        counts, times = Counter(self.name), dict.fromkeys(self.name, 0.0)
        for index, name in enumerate(self.name):
            times[name] += self.length(index)
        return [Total(name, counts[name], time) for name, time in times.items()]

    def in_order(self, indices: Iterable[int] | None = None) -> "array[int]":
        chosen = range(len(self)) if indices is None else indices
        return array("q", sorted(chosen, key=self.start.__getitem__))


@dataclass
class Timeline:
    """One process. It counts as keeping the GPU busy while any of its GPUs is."""

    device: str | None = None
    work: Spans = field(default_factory=Spans)
    """On the GPU. The lane is a stream, the link a correlation id, the detail a copy's bytes.
    Copies are named as PyTorch names them: `Memcpy HtoD (Pageable -> Device)`."""
    calls: Spans = field(default_factory=Spans)
    """Of the runtime and the driver. The lane is a thread, and the link a correlation id."""
    ops: Spans = field(default_factory=Spans)
    """PyTorch's. The link is autograd's sequence number, and the detail its `Operands`."""
    ranges: Spans = field(default_factory=Spans)
    """Steps, loaders, optimisers, and what the user marked."""
    frames: Spans = field(default_factory=Spans)
    """The user's Python functions, named as `model.py:12`."""
    overhead: Spans = field(default_factory=Spans)
    """The profiler's own."""
    work_totals: list[Total] = field(default_factory=list)
    call_totals: list[Total] = field(default_factory=list)
    tool: str = "torch"
    reports: frozenset[str] = frozenset()
    """Which tables of `nsys stats` it came from, since each may be in a file of its own."""
