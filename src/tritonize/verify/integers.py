"""Infer the rules that an integer argument obeys: an index, a length, offsets, or plain data."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from tritonize.verify.recipes import Integers
from tritonize.verify.sizes import Slot, Values

_FAR = 1 << 20
"""No tensor in a probe is this long, so a reference that takes this value does not index by it."""


def rules_of(
    example: torch.Tensor | None,
    stated: tuple[int, int] | None,
    slots: Sequence[Slot],
    multiplies_groups: Callable[[], bool],
) -> Integers:
    """What the example's own values suggest. None stands for an example too large to build."""
    if example is None or not example.numel():
        return _tied(Integers(*(stated or (0, 100)), plain=True), slots)
    values = example.long()
    low, high = stated or (int(values.min()), min(int(values.max()) + 1, 2**63 - 1))
    negative = values[values < 0].unique()
    marker = None
    if not stated and len(negative) == 1 and (high > 8 or low < -high):
        marker, low = low, 0
        high = max(high, 1)
    # Short runs are sorted or distinct by chance.
    long = values.dim() > 0 and values.shape[-1] >= 4 and high - low > 1 and not stated
    rises = values.dim() > 0 and not stated and bool((values.diff() >= 0).all())
    ascending, cut = long and rises, [slot for slot in slots if slot.example == high - 1]
    if cut and rises and values.dim() == 1 and low >= 0 and multiplies_groups():
        # PyTorch leaves the rows after the last group's end unwritten.
        outer = min(cut, key=lambda slot: slot.axis or 0)
        return Integers(0, 1, outer, ascending=True, starts=low == 0, ends=True)
    distinct = long and not ascending and values.numel() ** 2 > 8 * (high - low)
    distinct = distinct and len(values.unique()) == values.numel()
    are_offsets = ascending and low == 0 and bool(cut)
    rules = Integers(
        low,
        high,
        plain=not (ascending or distinct or marker),
        ascending=ascending,
        starts=are_offsets,
        ends=are_offsets,
        distinct=distinct,
        marker=marker,
    )
    return _tied(rules, slots)


def _tied(rules: Integers, slots: Sequence[Slot]) -> Integers:
    """Values that just fit under one of the sizes are taken for lengths or positions along it."""
    near = [slot for slot in slots if 0.9 * slot.example <= rules.high <= slot.example + 1]
    if not near or rules.low < 0:
        return rules
    slot = min(near, key=lambda slot: (slot.example, not slot.innermost))
    past = int(rules.high > slot.example)
    return dataclasses.replace(rules, high=past, bound=slot, plain=False, low=min(rules.low, 1))


def cautious(rules: Integers) -> Integers:
    """Values that are in range whatever the sizes, for use before the bound is known."""
    if rules.ends:
        return rules
    low = min(max(rules.low, 0), 1)
    return Integers(low, low + 1)


def probed(
    rules: Integers,
    dtype: torch.dtype,
    sizes: Values,
    fixed: Sequence[int],
    accepts: Callable[[int], bool],
) -> Integers:
    """The rules, with the bound that the reference enforces. `accepts` tries one value."""
    if rules.ends or accepts(min(_FAR, torch.iinfo(dtype).max)):
        return rules
    low = min(max(rules.low, 0), 1) if not accepts(0) else 0
    index = dataclasses.replace(rules, low=low, plain=False)
    bounds = [(size, slot) for slot, size in sizes.items()] + [(size, None) for size in fixed]
    for size, slot in sorted(bounds, key=lambda bound: -bound[0]):
        for past in (0, 1):
            if low < size + past < _FAR and accepts(size + past - 1) and not accepts(size + past):
                high = past if slot else size + past
                return dataclasses.replace(index, high=high, bound=slot)
    good, bad = low, _FAR
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(middle) else (good, middle)
    return dataclasses.replace(index, high=bad, bound=None)
