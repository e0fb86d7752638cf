"""Put profiles to every rule, and rank what is found."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from tritonize.doctor.cpu.examine import examine_cpu
from tritonize.doctor.kernels.examine import examine_kernels
from tritonize.doctor.profile import Profile
from tritonize.doctor.timelines.examine import examine_timelines
from tritonize.doctor.timelines.names import FAULT, MIGRATION
from tritonize.records.diagnosis import Diagnosis, Finding, KernelSummary, Source

MAX_TIMED_KERNELS = 1000


def diagnose(profiles: Sequence[Profile]) -> Diagnosis:
    read = Diagnosis(
        sources=[Source(file=p.file, format=p.format, kind=_kind(p)) for p in profiles],
        notes=[note for profile in profiles for note in profile.notes],
    )
    examiners = examine_kernels, examine_timelines, examine_cpu
    found = joined([read, *(examine(profiles) for examine in examiners)])
    listed = {kernel.file for kernel in found.kernels}
    timed = [kernel for p in profiles if p.file not in listed for kernel in _timed_kernels(p)]
    return found.model_copy(update={"kernels": found.kernels + timed})


def _kind(profile: Profile) -> Literal["kernel", "timeline", "cpu"]:
    return "timeline" if profile.timeline else "cpu" if profile.cpu else "kernel"


def _timed_kernels(profile: Profile) -> list[KernelSummary]:
    """A timeline knows no more of its kernels than how long they took."""
    if (timeline := profile.timeline) is None:
        return []
    totals = sorted(timeline.work_totals or timeline.work.totals(), key=lambda row: -row.time_us)
    return [
        KernelSummary(name=row.name, file=profile.file, launches=row.count, time_us=row.time_us)
        for row in totals[:MAX_TIMED_KERNELS]
        if not row.name.startswith(("Memcpy", "Memset", FAULT, MIGRATION))
    ]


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
