"""Run one program in the interpreter, and keep the sectors that each load and store touches."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tritonize.compat.triton_tracing import Kind, Place, current_place, program_runner
from tritonize.doctor.source.memory import BUFFER_BITS, Memory, made_up
from tritonize.launches.record import Launch
from tritonize.targets import SECTOR_BYTES

_MOST_WORK = 60_000
"""Of one program. Only a `while` loop, whose length is not known, gets here."""
_TILE_SIDE = 16
"""The least that tensor cores take."""


class EndlessError(Exception):
    pass


class Site(NamedTuple):
    """A load, store or atomic of the source, on one buffer."""

    kind: Kind
    place: Place
    shape: tuple[int, ...]
    itemsize: int
    buffer: int


class Event(NamedTuple):
    site: Site
    sectors: np.ndarray
    """Sorted, each once."""
    used: int
    """Distinct bytes."""
    weight: float
    """How many it stands for, with the steps of loops that were not run."""
    clock: float
    """The bytes that the program had put into the cache before, those steps included."""
    step: int
    """Events that share it are in one step of one loop."""


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    tiles: dict[Site, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)
    """Addresses and masks in full, for a few of each site's events."""
    work: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """What it cost to interpret, by the lengths of the loops around it."""
    float_ops: float = 0.0
    dots: Counter[tuple[Place, int, str]] = field(default_factory=Counter)
    """Products, by place, bits and precision."""
    summed_products: Counter[tuple[Place, int]] = field(default_factory=Counter)
    """Products of two broadcast tiles that were then added up, by place and size of the result."""


class Tracer:
    """Runs programs of a launch. Making one ends this process's ability to compile."""

    def __init__(self, launch: Launch, memory: Memory) -> None:
        self.grid, self.memory = launch.grid, memory
        self._run = program_runner(
            launch.kernel, launch.arguments, launch.grid, memory.address_of, self
        )

    def trace(self, program: int, steps: int, *, real: bool = True, vary: bool = False) -> Trace:
        """Run at most `steps` of each loop. What is not real is zero, or made up with `vary`."""
        self._trace, self._steps, self._real, self._vary = Trace(), steps, real, vary
        self._weight, self._clock, self._step, self._spent = 1.0, 0.0, 0, 0.0
        self._lengths: tuple[int, ...] = ()
        self._seen: Counter[Site] = Counter()
        self._product: tuple[np.ndarray, Place] | None = None
        x, y, _ = self.grid
        self._run((program % x, program // x % y, program // (x * y)))
        return self._trace

    def _spend(self, work: float) -> None:
        self._trace.work[self._lengths] += work  # type: ignore[assignment]
        self._spent += work
        if self._spent > _MOST_WORK:
            raise EndlessError("a loop goes on for too long")

    def access(
        self, kind: Kind, addresses: np.ndarray, mask: np.ndarray, itemsize: int, fleeting: bool
    ) -> None:
        self._spend(4 + addresses.size / 1024)
        active = distinct(np.sort(addresses[mask]))
        if not active.size:
            return
        buffer = int(active[0]) >> BUFFER_BITS
        site = Site(kind, current_place(), addresses.shape, itemsize, buffer)
        sectors = distinct(active // SECTOR_BYTES)
        event = Event(site, sectors, active.size * itemsize, self._weight, self._clock, self._step)
        self._trace.events.append(event)
        self._clock += 0 if fleeting else sectors.size * SECTOR_BYTES
        self._seen[site] += 1
        if self._seen[site] in (1, 2, 7, 20):
            self._trace.tiles.setdefault(site, []).append((addresses, mask))

    def values(self, addresses: np.ndarray, dtype: np.dtype, floating: bool) -> np.ndarray | None:
        found = self.memory.read(addresses, dtype) if self._real else None
        return made_up(addresses, dtype, floating) if found is None and self._vary else found

    def loop(self, steps: Iterator[Any], count: int) -> Iterator[Any]:
        weight, lengths, clock = self._weight, self._lengths, self._clock
        taken = min(count, self._steps)
        self._lengths = (*lengths, count)
        try:
            for number, step in enumerate(itertools.islice(steps, taken)):
                # The first stands for itself alone: it is the one that finds nothing in the cache.
                self._weight = weight * (count - 1) / (taken - 1) if number else weight
                self._step += 1
                self._spend(1)
                yield step
            self._clock += (self._clock - clock) * (count / taken - 1) if taken else 0
        finally:
            self._weight, self._lengths = weight, lengths
            self._step += 1

    def arithmetic(self, op: Any, operands: tuple[np.ndarray, ...], result: np.ndarray) -> None:
        size = operands[0].size
        self._spend(0.5 + size / 16384)
        self._trace.float_ops += self._weight * size
        if op is np.multiply and _is_outer(*operands):
            self._product = result, current_place()
        elif op is np.add and self._product and any(x is self._product[0] for x in operands):
            self._trace.summed_products[self._product[1], result.size] += round(self._weight * size)

    def dot(self, products: int, bits: int, precision: str) -> None:
        self._trace.dots[current_place(), bits, precision] += round(self._weight * products)


def distinct(ordered: np.ndarray) -> np.ndarray:
    keep = np.ones(ordered.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=keep[1:])
    return ordered[keep]


def _is_outer(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether each is repeated along a long axis on which the other varies."""
    axes = zip(a.shape, a.strides, b.strides, strict=False)
    repeated = {(one == 0, other == 0) for size, one, other in axes if size >= _TILE_SIDE}
    return {(True, False), (False, True)} <= repeated
