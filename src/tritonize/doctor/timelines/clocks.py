"""Set the GPU's clock by the host's. In a virtual machine the two can be milliseconds apart."""

import copy
import dataclasses
from array import array

from tritonize.doctor.timelines.record import NO_LINK, Timeline

_SAMPLE = 20_000
_LAUNCH_US = 5
"""From the start of a call to the start of its work, on an idle GPU."""
_NOTICEABLE_US = 20
_STRAYS = 0.02
_IDLE_US, _IDLE_SHARE, _FEWEST = 5, 0.1, 8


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
    # A long queue makes all work late too: but not after a gap, and not by the same time.
    prompt, free = 0, work.end[pairs[0][0]]
    for index, call in pairs:
        is_least = work.start[index] - calls.start[call] < lags[0] + _NOTICEABLE_US
        prompt += is_least and work.start[index] - free > _IDLE_US
        free = max(free, work.end[index])
    return lags[0] - _LAUNCH_US if prompt >= max(_FEWEST, _IDLE_SHARE * len(pairs)) else 0.0
