"""Set the GPU's clock by the host's. In a virtual machine the two can be milliseconds apart."""

import copy
import dataclasses
from array import array
from itertools import pairwise

from tritonize.doctor.timelines.record import NO_LINK, Timeline

_SAMPLE = 20_000
_LAUNCH_US = 5
"""From the start of a call to the start of its work, on an idle GPU."""
_NOTICEABLE_US = 20
_STRAYS = 0.02
_IDLE_US, _IDLE_SHARE = 10, 0.1


def aligned(timeline: Timeline) -> tuple[Timeline, float]:
    """The timeline, and by how much its GPU's clock was ahead."""
    if not (ahead := _ahead(timeline)):
        return timeline, 0.0
    work = copy.copy(timeline.work)
    work.start = array("d", (time - ahead for time in work.start))
    work.end = array("d", (time - ahead for time in work.end))
    return dataclasses.replace(timeline, work=work), ahead


def _ahead(timeline: Timeline) -> float:
    """No work starts before its call, and an idle GPU starts what it is given at once."""
    work, calls = timeline.work, timeline.calls
    sample = work.in_order(range(min(len(work), _SAMPLE)))
    links = {work.link[index] for index in sample} - {NO_LINK}
    by_link = {link: call for call, link in enumerate(calls.link) if link in links}
    pairs = [(index, by_link[link]) for index in sample if (link := work.link[index]) in by_link]
    if not pairs:
        return 0.0
    lags = sorted(work.start[index] - calls.start[call] for index, call in pairs)
    if (early := lags[int(_STRAYS * len(lags))]) < -_NOTICEABLE_US:
        return early - _LAUNCH_US
    if min(work.start[index] - calls.end[call] for index, call in pairs) < _NOTICEABLE_US:
        return 0.0
    # A queue that never empties makes all work late too, but leaves no gaps.
    idle, free = 0, 0.0
    for before, after in pairwise(sample):
        free = max(free, work.end[before])
        idle += work.start[after] - free > _IDLE_US
    return lags[0] - _LAUNCH_US if idle > _IDLE_SHARE * len(sample) else 0.0
