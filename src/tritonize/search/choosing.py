"""Decide what the table should hold for one kernel and size class. Nothing here imports torch."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tritonize.records.retuning import Config, RetunedEntry, SizeTimes
from tritonize.search.table import Key

# A smaller gain may be noise. Replacing asks for more, so that a second run changes nothing.
_GAIN_TO_ADD = 0.005
_GAIN_TO_REPLACE = 0.02

Size = TypeVar("Size")


@dataclass(frozen=True)
class Sample:
    """One launch at one size. Times are in microseconds."""

    key: Key
    extents: tuple[int, ...]
    in_use: Config
    listed: bool
    """Whether the table has an entry under `key`."""
    before_us: float
    default_us: float | None
    contenders: Sequence[tuple[Config, float]]
    """The first spells out what is in use, if that runs."""
    label: str = ""
    runs: bool = True
    """Whether what is in use does. If not, `before_us` is the default's."""
    bypassed: bool = False
    """Whether another kernel takes this very call."""

    def time_of(self, config: Config) -> float | None:
        return next((time for other, time in self.contenders if other == config), None)


@dataclass
class Choice:
    """Among the contenders that ran at every size of a class."""

    samples: list[Sample]
    locked: bool = False
    rejected: list[Config] = field(default_factory=list)

    def pick(self) -> Config | None:
        """The entry to write, or None to leave the table as it is."""
        first, costs = self.samples[0], []
        for config, _ in () if self.locked else first.contenders:
            times = [sample.time_of(config) for sample in self.samples]
            ratios = [t / s.before_us for t, s in zip(times, self.samples, strict=True) if t]
            if len(ratios) == len(times) and config not in self.rejected:
                costs.append((statistics.geometric_mean(ratios), config))
        cost, best = min(costs, key=lambda pair: pair[0], default=(1.0, None))
        gains = cost < 1 - (_GAIN_TO_REPLACE if first.listed else _GAIN_TO_ADD)
        if gains or not all(sample.runs for sample in self.samples):
            return best
        # What is in use has won. Entering it shows that this class was measured.
        unchanged = (config for cost, config in costs if cost == 1 and not first.listed)
        return next(unchanged, None)

    def outcome(self) -> RetunedEntry:
        first, pick = self.samples[0], self.pick()
        return RetunedEntry(
            kernel=first.key[0],
            size_class=first.key[2],
            action="kept" if pick is None else "replaced" if first.listed else "added",
            config=first.in_use if pick is None else pick,
            previous=first.in_use,
            tried=max(len(first.contenders), 1),
            rejected=self.rejected,
            sizes=[
                SizeTimes(
                    extents=sample.extents,
                    label=sample.label,
                    device_us=(pick and sample.time_of(pick)) or sample.before_us,
                    before_us=sample.before_us,
                    default_us=sample.default_us,
                )
                for sample in self.samples
            ],
        )


def grouped(samples: Iterable[Sample], notes: list[str]) -> dict[Key, Choice]:
    choices: dict[Key, Choice] = {}
    for sample in samples:
        choices.setdefault(sample.key, Choice([])).samples.append(sample)
    for (kernel, _, size), choice in choices.items():
        if not all(sample.runs for sample in choice.samples):
            notes.append(f"What {kernel} had at {size} does not run here, so it was not timed.")
        if all(sample.bypassed for sample in choice.samples):
            notes.append(
                f"The Gluon kernel takes these sizes. The entry for {kernel} at {size} serves the "
                "calls that it does not take."
            )
    return choices


def agreeing(
    choices: Mapping[Key, Choice],
    sizes: Mapping[Size, list[Sample]],
    disagreeing: Callable[[Size, dict[Key, Config]], list[Key]],
) -> dict[Key, Config]:
    """The best entries that, together, give the right results at every size."""
    passed: dict[Size, dict[Key, Config]] = {}
    while True:
        picks = {key: pick for key, choice in choices.items() if (pick := choice.pick())}
        for spec, samples in sizes.items():
            used = {sample.key: picks[sample.key] for sample in samples if sample.key in picks}
            if used and passed.get(spec) != used and (wrong := disagreeing(spec, used)):
                for key in wrong:
                    choices[key].rejected.append(picks[key])
                break
            passed[spec] = used
        else:
            return picks
