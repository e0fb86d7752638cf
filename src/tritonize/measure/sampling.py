"""Let contenders take turns, so that drift hits all of them alike, until their medians are sure."""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)

FEWEST_SAMPLES = 5
MOST_SAMPLES = 500
_WARM_UP_SHARE = 0.1
_LONGEST_WARM_UP = 0.1
_TIGHT = 0.004
"""Half the interval over the median. Two such intervals fit well inside a tie's 2%."""
_TIGHT_FROM = 40
"""Fewer samples than this may agree by luck."""


def interleaved(
    samplers: Mapping[Name, Callable[[], float]], budget: float
) -> dict[Name, list[float]]:
    """As many samples of each. It takes more than `budget` seconds only to reach FEWEST_SAMPLES."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    shuffler, began = random.Random(0), perf_counter()
    warm_up = min(_WARM_UP_SHARE * budget, _LONGEST_WARM_UP)  # an idle GPU has slow clocks
    while samplers and perf_counter() - began < warm_up:
        for sampler in samplers.values():
            sampler()
    for count in range(1, MOST_SAMPLES + 1):
        # The order changes, so that no contender always follows the same one.
        for name in shuffler.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
        if count >= FEWEST_SAMPLES and perf_counter() - began >= budget:
            break
        if count >= _TIGHT_FROM and count % 10 == 0 and all(map(_is_tight, samples.values())):
            break
    return samples


def _is_tight(samples: Sequence[float]) -> bool:
    """By the order statistics that bound a median 95% of the time, which cost next to nothing."""
    ordered, middle = sorted(samples), len(samples) // 2
    reach = math.ceil(0.98 * math.sqrt(len(samples)))
    return ordered[middle + reach] - ordered[middle - reach] <= 2 * _TIGHT * ordered[middle]
