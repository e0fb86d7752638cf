"""Choose the programs to interpret, and how much of each loop."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tritonize.doctor.source.tracing import Site, Trace, Tracer
from tritonize.targets import SECTOR_BYTES

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Steps of this never fall into the rhythm of a grid."""
_BRIEF = 2
"""The steps of each loop that show what two programs share."""
_STEPS = (1024, 256, 64, 32, 16, 8, 4, 3)


@dataclass(frozen=True)
class Sample:
    spread: list[Trace]
    """Programs from all over the grid, which together stand for it."""
    steps: int
    """The most that were run of any loop."""
    middle: Trace
    near: list[Trace]
    """Programs that run so soon before or after `middle` that a cache holds what they share."""
    reach: int
    """How many programs that stretch holds."""
    ends: list[Trace]
    programs: int
    """How many different ones were run."""

    @property
    def is_cut(self) -> bool:
        lengths = (n for trace in self.spread for loops in trace.work for n in loops)
        return max(lengths, default=0) > self.steps


@dataclass(frozen=True)
class Dependence:
    """What changes with the values that a kernel loads."""

    sites: frozenset[Site]
    loops: bool

    def __bool__(self) -> bool:
        return self.loops or bool(self.sites)


def dependence(tracer: Tracer, real: bool) -> Dependence:
    """Run a program on two sets of made-up values. With `real`, only unknown ones are made up."""
    program = _middle(math.prod(tracer.grid))
    runs = [tracer.trace(program, _BRIEF, real=real, vary=vary) for vary in (False, True)]
    one, other = map(_by_site, runs)
    sites = {site for site in one.keys() | other.keys() if one[site] != other[site]}
    return Dependence(frozenset(sites), runs[0].work.keys() != runs[1].work.keys())


def sample(tracer: Tracer, resident: int, cache_bytes: int, irregular: bool, work: int) -> Sample:
    """`work` bounds the effort in steps and not in seconds, so every machine takes one sample."""
    count = math.prod(tracer.grid)
    at = _middle(count)
    middle = tracer.trace(at, _BRIEF)
    wanted = min(count, 32 if irregular else 4)
    wanted = max(min(wanted, int(work / _work(middle, _STEPS[-3]))), min(count, 2))
    # One from each equal stretch of the grid.
    chosen = [int((k + (k + 1) * _GOLDEN % 1) * count / wanted) for k in range(wanted)]
    briefs = [tracer.trace(program, _BRIEF) for program in chosen]
    affordable = (n for n in _STEPS if sum(_work(brief, n) for brief in briefs) <= work)
    steps = next(affordable, _STEPS[-1])
    spread = [
        tracer.trace(program, steps) if _work(brief, steps) > _work(brief, _BRIEF) else brief
        for program, brief in zip(chosen, briefs, strict=True)
    ]

    touched = sum(
        e.weight * e.sectors.size * SECTOR_BYTES for trace in spread for e in trace.events
    )
    reach = min(count, max(resident, int(cache_bytes * wanted / max(touched, 1))))
    x, y, _ = tracer.grid
    first = min(max(at - reach // 2, 0), count - reach)
    distances = [d for d in (1, 2, 8, x, x * y) if d < reach]
    others = {at + sign * d for d in distances for sign in (1, -1)} | {first, first + reach - 1}
    near = sorted(program for program in others - {at} if 0 <= program < count)
    ends = sorted({0, count - 1})
    return Sample(
        spread,
        steps,
        middle,
        [tracer.trace(program, _BRIEF) for program in near],
        reach,
        [tracer.trace(program, _BRIEF) for program in ends],
        len({at, *chosen, *near, *ends}),
    )


def _middle(count: int) -> int:
    return int(count * _GOLDEN)


def _work(brief: Trace, steps: int) -> float:
    """What the program would cost with this many steps of each loop."""
    return 1 + sum(
        work * math.prod(min(n, steps) / min(n, _BRIEF) for n in lengths)
        for lengths, work in brief.work.items()
    )


def _by_site(trace: Trace) -> dict[Site, list[bytes]]:
    found = defaultdict(list)
    for event in trace.events:
        found[event.site].append(event.sectors.tobytes())
    return found
