"""Which of a file's launches to study, and which of an autotuner's configurations to judge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonize.doctor.source.chips import Chip
from tritonize.doctor.source.estimate import Case, estimate
from tritonize.doctor.source.study import Study
from tritonize.launches.capture import Captured
from tritonize.port.recording import Phase

MOST_CONFIGURATIONS = 8


@dataclass
class Group:
    """Launches that are alike, each with all its configurations."""

    choices: list[Captured]
    phase: Phase
    launches: int = 1

    @property
    def tried(self) -> list[Captured]:
        """Spread over the list, which tends to run from one extreme to the other."""
        count = min(len(self.choices), MOST_CONFIGURATIONS)
        step = (len(self.choices) - 1) / max(count - 1, 1)
        return [self.choices[round(k * step)] for k in range(count)]

    def labelled(self, study: Study, captured: Captured) -> Study:
        compiled = study.compiled.model_copy(update={"phase": self.phase})
        study = replace(study, compiled=compiled, launches=self.launches)
        if captured.origin.tuning is None:
            return study
        names = (*captured.origin.tuned, "num_warps", "num_stages")
        config = study.compiled.config
        return replace(
            study,
            choice=self.choices.index(captured),
            choices=(len(self.tried), len(self.choices)),
            settings=", ".join(f"{name}={config[name]}" for name in names if name in config),
        )

    def made_as(self, study: Study) -> Captured | None:
        """The launch that `study` is of, where this group is from another recording of the file."""
        for captured in self.choices[study.choice or 0 :][:1]:
            if (captured.launch.name, captured.launch.grid) == (
                study.compiled.name,
                study.compiled.grid,
            ):
                return captured
        return None


def groups_of(launches: Sequence[tuple[Phase, Captured]]) -> list[Group]:
    """In order. What is launched at import, or only warmed up, counts if nothing else does."""
    called = [pair for pair in launches if pair[0] != "import"] or launches
    called = [pair for pair in called if not pair[1].call.warmup] or called
    tunings: dict[object, tuple[Phase, list[Captured]]] = {}
    for phase, captured in called:
        tuning = captured.origin.tuning
        if math.prod(captured.launch.grid):
            tunings.setdefault(captured if tuning is None else tuning, (phase, []))[1].append(
                captured
            )
    # To reach a backward pass, the forward pass is recorded a second time.
    repeats = 2 if any(phase == "backward" for phase, _ in called) else 1
    groups: dict[object, Group] = {}
    counts: dict[object, float] = {}
    for phase, choices in tunings.values():
        launch = choices[0].launch
        key = (launch.kernel.fn, launch.grid, _form((*launch.arguments.values(), launch.options)))
        counts[key] = counts.get(key, 0) + (1 / repeats if phase == "forward" else 1)
        groups.setdefault(key, Group(choices, phase)).launches = math.ceil(counts[key])
    return list(groups.values())


def _form(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if hasattr(value, "shape"):
        parts = getattr(value, "dtype", None), getattr(value, "block_shape", None)
        return str((tuple(value.shape), *parts))
    return float if isinstance(value, float) else repr(value)


def fastest(studies: Sequence[Study], chip: Chip) -> Study:
    """An autotuner keeps the fastest, so the faults of the others cost nothing."""

    def cost(study: Study) -> tuple[float, ...]:
        if study.work is None:
            return math.inf, study.spill_bytes, -study.compiled.occupancy
        found = estimate(Case(study, study.work, chip))
        return round(math.log(found.time_us), 2), sum(found.units.values())

    return min(studies, key=cost)
