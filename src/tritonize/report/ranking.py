"""The contenders of one case in order of device time, with ties sharing a place."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.measure.estimate import compare
from tritonize.records.measurement import Measurement
from tritonize.records.store import moment
from tritonize.records.timing import Estimate
from tritonize.report.contests import Contest, Ratio, time_of


@dataclass(frozen=True)
class Place:
    contender: str
    record: Measurement | None
    """None if it was not measured."""
    rank: int | None = None
    """None if it has no time to believe."""
    time: Estimate | None = None
    wall: Estimate | None = None
    speedup: Ratio | None = None
    earlier: bool = False
    """Whether it is from another run than the newest of this case."""


def ranking_of(contest: Contest, expected: Sequence[str]) -> list[Place]:
    """Those with no time come last, and with them any of the `expected` that have no record."""
    entries = list(contest.entries.values())
    newest = max(reversed(entries), key=lambda entry: moment(entry.record)).record.run
    timed = [(time, entry) for entry in entries if (time := time_of(entry.record))]
    places: list[Place] = []
    rank, leader = 0, None
    for position, (time, entry) in enumerate(sorted(timed, key=lambda pair: pair[0].median), 1):
        # Against the first of the place, lest a chain of near ties join the fastest and slowest.
        if leader is None or compare(time, leader) != "tie":
            rank, leader = position, time
        record = entry.record
        wall, earlier = time_of(record, "wall"), record.run != newest
        places.append(Place(record.contender, record, rank, time, wall, entry.speedup(), earlier))
    places += [Place(e.record.contender, e.record) for e in entries if not time_of(e.record)]
    return places + [Place(name, None) for name in expected if name not in contest.entries]
