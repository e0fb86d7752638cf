"""Find which of the example's sizes are free, and which are tied, by trying the reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritonize.verify.survey import Survey
from tritonize.verify.trial import Sizes

SMALLEST_LONE_SCALAR = 16
"""A smaller integer argument that no tensor is tied to is more likely a mode, an axis or a k."""
_MOST_SUBSETS = 48


class Slot(NamedTuple):
    """A place that holds a size: an axis of a tensor argument, or an integer."""

    leaf: int
    axis: int | None
    example: int
    name: str
    innermost: bool = False
    in_constructor: bool = False


Values = dict[Slot, int]
Measure = Callable[[Values], Survey | None]
"""Runs the reference with these sizes. None means that it refused them."""


@dataclass(frozen=True)
class Symbol:
    """A free size. Each of its slots holds `scale * size + offset`."""

    slots: tuple[tuple[Slot, int, int], ...]
    least: int = 2
    """The smallest size above 1 at which the reference still does all its work."""

    @property
    def example(self) -> int:
        slot, scale, offset = self.slots[0]
        return (slot.example - offset) // scale

    @property
    def name(self) -> str:
        slot, scale, _ = self.slots[0]
        return slot.name if scale == 1 else f"{slot.name} / {scale}"

    @property
    def innermost(self) -> bool:
        return any(slot.innermost for slot, _, _ in self.slots)

    def at(self, size: int) -> Values:
        return {slot: scale * size + offset for slot, scale, offset in self.slots}


def resolved(symbols: Sequence[Symbol], sizes: Sizes) -> Values:
    """The slots that these sizes fill. All others keep the example's value."""
    pairs = zip(symbols, sizes, strict=True)
    return {slot: value for symbol, size in pairs for slot, value in symbol.at(size).items()}


def find_symbols(slots: Sequence[Slot], measure: Measure) -> list[Symbol]:
    point = _cheap_point(slots, measure)
    if (start := measure(point)) is None:
        return []
    groups: list[list[Slot]] = []
    stuck: list[Slot] = []
    for value in sorted({slot.example for slot in slots}, reverse=True):
        free, rest = _split([slot for slot in slots if slot.example == value], point, measure)
        groups += free
        stuck += rest

    inert = [group for group in groups if _is_inert(group, point, measure, start)]
    groups = [group for group in groups if group not in inert]
    for slot in [slot for group in inert for slot in group] + [s for s in stuck if s.axis is None]:
        # The reference may use a width only for a scale, while a kernel takes it for the length.
        twins = [group for group in groups if group[0].example == slot.example >= 8]
        for group in sorted(twins, key=lambda group: not any(s.innermost for s in group)):
            if measure(point | dict.fromkeys([*group, slot], 2 * point[slot])):
                group.append(slot)
                stuck = [other for other in stuck if other != slot]
                break

    shapes = [tuple((slot, 1, 0) for slot in group) for group in groups]
    symbols = []
    for shape in [*shapes, *_related(stuck, point, measure)]:
        symbol = _with_least(_with_step(Symbol(shape), point, measure), point, measure)
        symbols.append(symbol)
        # An odd size, so that a rule about a product of sizes shows in the next symbol.
        odd = point | symbol.at(min(max(symbol.least, 37), symbol.example) | 1)
        point = odd if measure(odd) else point
    return sorted(symbols, key=lambda s: (s.slots[0][0].in_constructor, s.slots[0][0].leaf, s.name))


def _cheap_point(slots: Sequence[Slot], measure: Measure) -> Values:
    """The example's sizes; or smaller ones, for a reference that needs real values to run."""
    example = {slot: slot.example for slot in slots}
    if measure(example):
        return example
    for ceiling in (64, 256, 1024):
        point = {
            slot: value if value <= ceiling else max(math.gcd(value, ceiling), ceiling // 2)
            for slot, value in example.items()
        }
        if measure(point):
            return point
    return example


def _split(
    equal: list[Slot], point: Values, measure: Measure
) -> tuple[list[list[Slot]], list[Slot]]:
    """The smallest sets of equal slots that can change together, and the slots that cannot."""
    groups, rest = [], list(equal)
    subsets = (
        subset for count in range(1, len(equal)) for subset in itertools.combinations(equal, count)
    )
    eligible = (s for s in subsets if set(s) < set(rest) and any(map(_is_size, s)))
    for subset in itertools.islice(eligible, _MOST_SUBSETS if len(equal) < 16 else 0):
        # Both ways, because an index tensor may be shorter than its source but never longer.
        if all(_moves(subset, point, measure)):
            groups.append(list(subset))
            rest = [slot for slot in rest if slot not in subset]
    for whole in (rest, [slot for slot in rest if slot.axis is not None]):
        if any(map(_is_size, whole)) and any(_moves(whole, point, measure)):
            return [*groups, whole], [slot for slot in rest if slot not in whole]
    return groups, rest


def _is_size(slot: Slot) -> bool:
    return slot.axis is not None or slot.example >= SMALLEST_LONE_SCALAR


def _moves(slots: Sequence[Slot], point: Values, measure: Measure) -> Iterator[bool]:
    value = point[slots[0]]
    for other in (2 * value, value // 2) if value >= 4 else (2 * value, 3 * value):
        yield measure(point | dict.fromkeys(slots, other)) is not None


def _is_inert(group: list[Slot], point: Values, measure: Measure, start: Survey) -> bool:
    """Whether these are integers that change no tensor's size."""
    if any(slot.axis is not None for slot in group):
        return False
    value = point[group[0]]
    moved = (measure(point | dict.fromkeys(group, other)) for other in (2 * value, value // 2))
    return all(survey is None or survey.work == start.work for survey in moved)


def _related(
    stuck: list[Slot], point: Values, measure: Measure
) -> Iterator[tuple[tuple[Slot, int, int], ...]]:
    """Unequal sizes that move together: d and 2 * d, or n and n + 1."""
    values = sorted({slot.example for slot in stuck if point[slot] == slot.example >= 4})
    choices = (c for count in (2, 3, len(values)) for c in itertools.combinations(values, count))
    used: set[int] = set()
    for chosen in itertools.islice(choices, _MOST_SUBSETS):
        if len(chosen) < 2 or used & set(chosen):
            continue
        slots = [slot for value in chosen for slot in stuck if slot.example == value]
        unit = math.gcd(*chosen)
        shifted = tuple((slot, 1, slot.example - chosen[0]) for slot in slots)
        scaled = tuple((slot, slot.example // unit, 0) for slot in slots)
        for shape in (shifted, scaled):
            symbol = Symbol(shape)
            if symbol.example > 1 and measure(point | symbol.at(2 * symbol.example)):
                used.update(chosen)
                yield shape
                break


def _with_step(symbol: Symbol, point: Values, measure: Measure) -> Symbol:
    """The symbol counted in the smallest unit whose odd multiples the reference takes."""
    value = symbol.example
    steps = [step for step in range(1, min(value, 1024) + 1) if value % step == 0]
    for step in steps:
        stepped = Symbol(tuple((s, scale * step, offset) for s, scale, offset in symbol.slots))
        count = value // step
        pairs = [(37, 41), (5, 7), (count - 1, count - 2), (count + 1, count + 2)]
        if any(all(n > 0 and measure(point | stepped.at(n)) for n in pair) for pair in pairs):
            return stepped
    return symbol


def _with_least(symbol: Symbol, point: Values, measure: Measure) -> Symbol:
    start = measure(point)
    for size in (2, 3, *(2**power + 1 for power in range(2, 32))):
        if size >= symbol.example:
            break
        survey = measure(point | symbol.at(size))
        if survey and (not survey.has_empty or (start and start.has_empty)):
            return Symbol(symbol.slots, size)
    return Symbol(symbol.slots, max(symbol.example, 2))
