"""Which sectors come from L1, from L2 and from DRAM, scaled from a sample to the whole grid.

A cache serves a sector if less than its size has passed through it since that sector was last
touched. Where the sample leaves doubt, the cache is taken to serve it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from tritonize.doctor.source.memory import Buffer
from tritonize.doctor.source.sampling import Sample
from tritonize.doctor.source.tracing import Event, Site, Trace
from tritonize.targets import SECTOR_BYTES

Stream = tuple[int, bool]
"""A buffer, and whether it is written."""


@dataclass(frozen=True)
class Caches:
    l1_bytes: int
    last_bytes: int
    sms: int
    programs_per_sm: int
    """That run at once."""


@dataclass
class Levels:
    """The bytes of one site, over the whole grid."""

    used: float = 0.0
    touched: float = 0.0
    new: float = 0.0
    """Not touched before by the same program."""
    l2: float = 0.0
    dram: float = 0.0
    first: float = 0.0
    evicted: float = 0.0
    distance: float = 0.0


def stream_of(site: Site) -> Stream:
    return site.buffer, site.kind != "load"


def levels_of(
    sample: Sample,
    programs: int,
    buffers: dict[int, Buffer],
    caches: Caches,
    past_l1: Collection[Site],
    gathered: Collection[Site],
) -> dict[Site, Levels]:
    scale = programs / len(sample.spread)
    levels: dict[Site, Levels] = defaultdict(Levels)
    repeats: list[tuple[Site, np.ndarray, float]] = []
    for trace in sample.spread:
        for event, distances in zip(trace.events, _distances(trace), strict=True):
            each, level = scale * event.weight, levels[event.site]
            level.used += each * event.used
            level.touched += each * SECTOR_BYTES * event.sectors.size
            level.new += each * SECTOR_BYTES * (event.sectors.size - distances.size)
            if distances.size:
                repeats.append((event.site, distances, each * SECTOR_BYTES))

    for stream in set(map(stream_of, levels)):
        sites = [site for site in levels if stream_of(site) == stream]
        new = sum(levels[site].new for site in sites)
        is_gathered = any(site in gathered for site in sites)
        first, dram = _between(sample, programs, stream, buffers, new, caches, is_gathered)
        for site in sites:
            level, share = levels[site], levels[site].new / new
            level.first, level.dram, level.l2 = share * first, share * dram, level.new
            # What is small enough stays in every SM's L1.
            if site.kind == "load" and site not in past_l1 and first <= caches.l1_bytes / 2:
                level.l2 = min(level.new, level.first * caches.sms)

    # Programs that run at once crowd the last cache only with what they do not share.
    totals = {name: sum(vars(level)[name] for level in levels.values()) for name in vars(Levels())}
    at_once = min(programs, caches.sms * caches.programs_per_sm)
    crowd = at_once * totals["dram"] / max(totals["new"], 1)
    for site, distances, each in repeats:
        level = levels[site]
        has_l1 = site.kind == "load" and site not in past_l1
        far = distances[distances * caches.programs_per_sm > (caches.l1_bytes if has_l1 else -1)]
        level.l2 += each * far.size
        far = far[np.minimum(far * crowd, totals["first"]) > caches.last_bytes]
        # A buffer that all programs come back to is kept fresh by the others.
        lost = each * far.size * _unshared(site, levels)
        level.dram += lost
        level.evicted += lost
        level.distance = max(level.distance, float(far.max(initial=0)) * crowd)
    return dict(levels)


def _unshared(site: Site, levels: dict[Site, Levels]) -> float:
    peers = [level for other, level in levels.items() if stream_of(other) == stream_of(site)]
    return sum(level.dram - level.evicted for level in peers) / sum(level.new for level in peers)


def _distances(trace: Trace) -> list[np.ndarray]:
    """For each event's sectors that its stream had touched before, the bytes touched since."""
    events = trace.events
    if not events:
        return []
    sizes = [event.sectors.size for event in events]
    keys = np.concatenate([2 * e.sectors + (e.site.kind != "load") for e in events])
    owner = np.repeat(np.arange(len(events)), sizes)
    clock = np.array([event.clock for event in events])[owner]
    order = np.argsort(keys, kind="stable")
    again = np.flatnonzero(keys[order][1:] == keys[order][:-1])
    now, before = order[again + 1], order[again]
    distance = np.full(keys.size, -1.0)
    distance[now] = clock[now] - clock[before]
    # However long it goes round a small set, no more than that set comes between.
    weights = np.array([event.weight for event in events])[owner]
    np.minimum(distance, SECTOR_BYTES * weights[distance < 0].sum(), out=distance)
    return [part[part >= 0] for part in np.split(distance, np.cumsum(sizes)[:-1])]


def _between(
    sample: Sample,
    programs: int,
    stream: Stream,
    buffers: dict[int, Buffer],
    new: float,
    caches: Caches,
    is_gathered: bool,
) -> tuple[float, float]:
    """Of what is new to each program: the distinct bytes, and those that DRAM has to move."""
    own = _sectors([sample.middle], stream)
    near = _sectors(sample.near, stream)
    everything = _sectors([sample.middle, *sample.near, *sample.ends, *sample.spread], stream)
    size = buffers[stream[0]].size if stream[0] in buffers else np.inf
    size = -(-size // SECTOR_BYTES) * SECTOR_BYTES if np.isfinite(size) else size
    is_partial = sample.is_cut or is_gathered
    first = min(new, size if is_partial else _span(everything))
    if first <= caches.last_bytes / 2 or not own.size or sample.reach >= programs:
        return first, first
    alone = new * (1 - np.isin(own, near, assume_unique=True).mean())
    if is_gathered:
        alone *= max(1 - caches.last_bytes / first, 0)
    # Programs within reach of each other cannot fetch more than the addresses that they span.
    brief = sum(event.weight for event in _events([sample.middle], stream))
    brief /= len(_events([sample.middle], stream))
    window = min(_span(np.concatenate([own, near])) * brief, size)
    return first, max(first, min(alone, window * programs / sample.reach))


def _events(traces: Iterable[Trace], stream: Stream) -> list[Event]:
    return [e for trace in traces for e in trace.events if stream_of(e.site) == stream]


def _sectors(traces: Iterable[Trace], stream: Stream) -> np.ndarray:
    parts = [event.sectors for event in _events(traces, stream)]
    return np.unique(np.concatenate(parts)) if parts else np.zeros(0, np.int64)


def _span(sectors: np.ndarray) -> float:
    return float(np.ptp(sectors) + 1) * SECTOR_BYTES
