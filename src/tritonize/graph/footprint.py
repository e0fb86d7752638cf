"""From the steps of a call to the bytes and the work that its results really need.

One pass goes from the last step to the first, and keeps for each buffer which of its bytes are
still wanted. Where it knows how many are wanted but not which, it takes the cheapest case.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy
from numpy.lib.stride_tricks import as_strided

Axis = tuple[int, int]
"""A size, and a stride in bytes."""


@dataclass(eq=False)
class Buffer:
    """One storage. Its masks have a flag for each `grain` bytes, so whole tensors need just one."""

    outside: bool
    """It was there before the call."""
    size: int = 0
    grain: int = 0
    wanted: numpy.ndarray | None = None
    wanted_somewhere: float = 0
    """At least this many bytes are wanted, at places that are not known."""
    replaced_somewhere: float = 0
    """This many of the wanted bytes come from a later scatter."""
    wanted_lines: dict[Axis, float] = field(default_factory=dict)
    """The share of the lines along an axis, from each of which something is wanted."""
    only_summed: bool = True
    changed: numpy.ndarray | None = None
    changed_somewhere: float = 0

    def mask(self) -> numpy.ndarray:
        return numpy.zeros(self.size // self.grain, bool)

    def count(self, mask: numpy.ndarray | None) -> int:
        return 0 if mask is None else int(numpy.count_nonzero(mask)) * self.grain


class Region:
    """The bytes under a strided view: runs of `run` bytes, repeated along `axes`."""

    def __init__(self, buffer: Buffer, start: int, itemsize: int, axes: list[Axis]) -> None:
        self.buffer, self.start, self.run = buffer, start, itemsize
        self.axes: list[Axis] = []
        for size, stride in sorted(axes, key=lambda axis: axis[1]):
            if size > 1 and stride <= self.run and not self.axes:
                self.run += (size - 1) * stride  # adjacent, overlapping or expanded
            elif size > 1:
                self.axes.insert(0, (size, stride))
        span = self.run + sum((size - 1) * stride for size, stride in self.axes)
        self.bytes = min(span, self.run * math.prod(size for size, _ in self.axes))
        buffer.size = max(buffer.size, start + span)
        buffer.grain = math.gcd(buffer.grain, start, self.run, *(step for _, step in self.axes))

    def within(self, mask: numpy.ndarray) -> numpy.ndarray:
        grain = self.buffer.grain
        shape = [*(size for size, _ in self.axes), self.run // grain]
        strides = [*(stride // grain for _, stride in self.axes), 1]
        return as_strided(mask[self.start // grain :], shape, strides)


@dataclass(frozen=True)
class Access:
    region: Region
    share: float = 1.0
    """How much of the region is touched. Under 1, the places are not known."""
    lines: tuple[Axis, float] | None = None
    """For a read: an axis, and the share of the lines along it that are touched."""


@dataclass(frozen=True)
class Step:
    name: str
    reads: list[Access]
    writes: list[Access]
    flops: dict[str, float] | None = field(default_factory=dict)
    """None if they are not known."""
    escapes: bool = False
    """Python sees its result, as with `.item()`."""
    couples: Axis | None = None
    """An axis of the result along which each element depends on the whole line."""
    algebra: Literal["sum", "linear", "product"] | None = None


@dataclass
class Footprint:
    bytes_read: float = 0
    bytes_written: float = 0
    flops: Counter[str] = field(default_factory=Counter)
    uncounted: set[str] = field(default_factory=set)


def footprint(steps: list[Step], results: list[Region]) -> Footprint:
    total = Footprint()
    fresh = [region for region in results if not region.buffer.outside]
    for region in fresh:
        _want(Access(region), 1.0)
        region.buffer.only_summed = False
    returned = {buffer: buffer.count(buffer.wanted) for buffer in {item.buffer for item in fresh}}
    first_steps = {access.region.buffer: step for step in reversed(steps) for access in step.writes}
    for step in reversed(steps):
        _undo(step, total)
        for buffer in {access.region.buffer for access in step.writes}:
            if first_steps[buffer] is step and not buffer.outside and buffer not in returned:
                buffer.wanted = None

    for buffer, size in returned.items():  # what is still wanted was left uninitialised
        total.bytes_written += max(size - buffer.count(buffer.wanted), buffer.changed_somewhere)
    for buffer in {access.region.buffer for step in steps for access in step.reads + step.writes}:
        if buffer.outside:
            wanted = max(buffer.count(buffer.wanted), buffer.wanted_somewhere)
            total.bytes_read += max(wanted - buffer.replaced_somewhere, 0)
            total.bytes_written += max(buffer.count(buffer.changed), buffer.changed_somewhere)
    return total


def _undo(step: Step, total: Footprint) -> None:
    """Turn what is wanted of a step's results into what is wanted of its operands."""
    targets = [access.region.buffer for access in step.writes]
    summed = bool(targets) and all(item.only_summed and not item.outside for item in targets)
    lines = [item.wanted_lines.get(step.couples, 0.0) for item in targets if step.couples]
    share = max([float(step.escapes), *lines, *map(_supply, step.writes)])
    if not share:
        return
    for access in step.reads:
        _want(access, share)
        if not (step.algebra == "sum" or (step.algebra == "linear" and summed)):
            access.region.buffer.only_summed = False
    if step.flops is None:
        total.uncounted.add(step.name)
    elif step.algebra == "product" and summed:  # summing the operands first is far cheaper
        total.uncounted.add(f"{step.name} (only summed)")
    else:
        total.flops.update({unit: round(count * share) for unit, count in step.flops.items()})


def _want(access: Access, share: float) -> None:
    region, buffer = access.region, access.region.buffer
    if share * access.share >= 1:
        if buffer.wanted is None:
            buffer.wanted = buffer.mask()
        region.within(buffer.wanted)[...] = True
    else:
        buffer.wanted_somewhere = max(buffer.wanted_somewhere, share * access.share * region.bytes)
    if access.lines and region.bytes == buffer.size:
        axis, touched = access.lines
        buffer.wanted_lines[axis] = max(buffer.wanted_lines.get(axis, 0.0), share * touched)


def _supply(access: Access) -> float:
    """The share of a write that is wanted. Earlier steps need not supply what it does."""
    region, buffer = access.region, access.region.buffer
    if not access.share:
        return 0.0
    wanted = None if buffer.wanted is None else region.within(buffer.wanted)
    read_later = max(buffer.count(wanted), buffer.wanted_somewhere - (buffer.size - region.bytes))
    needed = read_later
    if buffer.outside:  # the caller sees all that no later step overwrites
        if buffer.changed is None:
            buffer.changed = buffer.mask()
        changed = region.within(buffer.changed)
        needed = max(needed, region.bytes - buffer.count(changed))
        if access.share >= 1:
            changed[...] = True
    buffer.wanted_lines.clear()

    if access.share < 1:
        written = access.share * region.bytes
        supplied = max(needed - (region.bytes - written), 0)
        buffer.changed_somewhere = max(buffer.changed_somewhere, supplied)
        buffer.replaced_somewhere += min(written, read_later)
        return min(supplied / written, 1.0)
    if wanted is not None:
        wanted[...] = False
    buffer.wanted_somewhere = max(buffer.wanted_somewhere - region.bytes, 0)
    if not buffer.outside:
        needed = max(needed - buffer.replaced_somewhere, 0)
    if region.bytes == buffer.size:
        buffer.replaced_somewhere = 0
    return min(needed / region.bytes, 1.0)
