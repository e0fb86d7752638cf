"""Put profiles to every rule, and rank what is found."""

from collections.abc import Iterable, Sequence
from typing import Any

from tritonize.doctor.cpu.examine import examine_cpu
from tritonize.doctor.kernels.examine import examine_kernels
from tritonize.doctor.profile import Profile
from tritonize.doctor.timelines.examine import examine_timelines
from tritonize.records.diagnosis import Diagnosis, Finding, Source


def diagnose(profiles: Sequence[Profile]) -> Diagnosis:
    read = Diagnosis(
        sources=[Source(file=profile.file, format=profile.format) for profile in profiles],
        notes=[note for profile in profiles for note in profile.notes],
    )
    examiners = examine_kernels, examine_timelines, examine_cpu
    return joined([read, *(examine(profiles) for examine in examiners)])


def joined(parts: Iterable[Diagnosis]) -> Diagnosis:
    lists: dict[str, Any] = {"findings": []}
    for part in parts:
        for name, items in part:
            if items and isinstance(items, list):
                lists.setdefault(name, []).extend(items)
    lists["findings"].sort(key=_gain, reverse=True)
    lists["notes"] = list(dict.fromkeys(lists.get("notes", [])))
    return Diagnosis(**lists)


def _gain(finding: Finding) -> tuple[float, float]:
    return finding.saving_us or 0.0, finding.saving_share or 0.0
