"""From samples to a median with an interval, and from two of those to a winner or a tie."""

from collections.abc import Sequence
from typing import Literal

import numpy

from tritonize.records.timing import Estimate

Outcome = Literal["faster", "tie", "slower"]

TIE = 0.02
"""A smaller difference is not worth a change of code, however certain it is."""
_RESAMPLES = 1000


def estimate(samples: Sequence[float]) -> Estimate:
    """The median and its 95% bootstrap interval. The same samples always give the same interval."""
    resamples = numpy.random.default_rng(0).choice(samples, (_RESAMPLES, len(samples)))
    low, high = numpy.quantile(numpy.median(resamples, axis=1), [0.025, 0.975])
    median = numpy.median(samples)
    return Estimate(median=float(median), low=float(low), high=float(high), count=len(samples))


def compare(time: Estimate, other: Estimate) -> Outcome:
    """How `time` stands to `other`: a tie if their intervals meet or they are within TIE."""
    if time.high < other.low and time.median * (1 + TIE) < other.median:
        return "faster"
    if other.high < time.low and other.median * (1 + TIE) < time.median:
        return "slower"
    return "tie"
