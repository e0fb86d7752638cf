"""What changed between two diagnoses. Runs differ in length, so times are per launch or step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from tritonize.records.diagnosis import Change, Diagnosis, Finding

TOTAL = "total time"
NOISE = 0.05
"""One profile a side gives no interval, so a smaller difference counts as none."""
SLIGHT = 0.01
"""Nor does a part of the breakdown change by less than this share of the whole."""

_Per = Literal["launch", "step"] | None
_Key = tuple[str, str, str]
"""The kind of profile, the rule, and the subject if that tells findings apart."""


def with_changes(before: Diagnosis, now: Diagnosis) -> Diagnosis:
    changes = [*_findings(before, now), *_breakdown(before, now), *_kernels(before, now)]
    notes = list(now.notes)
    if not _kinds(before) & _kinds(now):
        notes.append("--before names another kind of profile, so little can be compared.")
    elif before.timelines and now.timelines and not _stepped(before, now):
        notes.append(
            "Not both timelines mark steps, so their totals are compared: "
            "that holds only if both runs did the same work."
        )
    devices = [sorted({t.device for t in side.timelines if t.device}) for side in (before, now)]
    if all(devices) and devices[0] != devices[1]:
        notes.append(
            f"The GPU differs: {', '.join(devices[0])} before, {', '.join(devices[1])} now."
        )
    estimated = [any(kernel.estimated for kernel in side.kernels) for side in (before, now)]
    if any(estimated):
        which = "both sides" if all(estimated) else "one side"
        notes.append(f"What changed rests on estimated times on {which}.")
    return now.model_copy(update={"changes": changes, "notes": notes})


def _state(
    before: float | None, after: float | None, least: float = 0.0
) -> Literal["gone", "new", "better", "worse", "same"]:
    if before is None or after is None:
        return "new" if before is None else "gone"
    if abs(after - before) <= max(NOISE * before, least):
        return "same"
    return "better" if after < before else "worse"


def _stepped(*sides: Diagnosis) -> bool:
    return all(side.timelines and all(t.steps for t in side.timelines) for side in sides)


def _kinds(found: Diagnosis) -> set[str]:
    return {source.kind for source in found.sources}


def _keyed(found: Diagnosis, other: Diagnosis) -> dict[_Key, list[Finding]]:
    """A fix moves lines and renames ranges, so a program's unmatched findings go by rule alone."""
    kinds = {source.file: source.kind for source in found.sources}
    theirs = {(finding.rule, finding.subject) for finding in other.findings}
    groups: dict[_Key, list[Finding]] = defaultdict(list)
    for finding in found.findings:
        kind = kinds.get(finding.file, "kernel")
        is_named = kind == "kernel" or (finding.rule, finding.subject) in theirs
        groups[kind, finding.rule, finding.subject * is_named].append(finding)
    return dict(groups)


def _findings(before: Diagnosis, now: Diagnosis) -> Iterator[Change]:
    old, new = _keyed(before, now), _keyed(now, before)
    kinds = _kinds(before) & _kinds(now)
    pers: dict[str, _Per] = {
        "kernel": "launch",
        "timeline": "step" if _stepped(before, now) else None,
    }
    for key in old | new:
        per = pers.get(key[0])
        first, *others = dict.fromkeys(finding.subject for finding in new.get(key) or old[key])
        was, left = _saving(before, old.get(key, []), per), _saving(now, new.get(key, []), per)
        state: Literal["gone", "new", "better", "worse", "same", "unknown"]
        if key not in old or key not in new:
            silent = now if key in old else before
            judged = key[0] in kinds and not _unmeasured(silent, key)
            state = "unknown" if not judged else "gone" if key in old else "new"
        elif was is not None and left is not None:
            state = _state(was, left)
        else:
            state = _state(_weight(old[key], new[key]), _weight(new[key], old[key]))
        yield Change(
            kind="finding",
            subject=first + f", and {len(others)} more" * bool(others),
            rule=key[1],
            state=state,
            before_us=was,
            after_us=left,
            per=per,
        )


def _unmeasured(found: Diagnosis, key: _Key) -> bool:
    _, rule, kernel = key
    gaps = [gap for gap in found.not_measured if rule in gap.rules]
    # A kernel that is no longer there may have been renamed, so any gap may be its own.
    named = any(kernel == summary.name for summary in found.kernels)
    return any(not named or not gap.subjects or kernel in gap.subjects for gap in gaps)


def _saving(found: Diagnosis, findings: Sequence[Finding], per: _Per) -> float | None:
    """The mean over the files, which are ranks of one job or views of one kernel."""
    by_file: dict[str, float] = defaultdict(float)
    for finding in findings:
        if finding.saving_us is not None:
            by_file[finding.file] += finding.saving_us / _repeats(found, finding, per)
    return sum(by_file.values()) / len(by_file) if by_file else None


def _repeats(found: Diagnosis, finding: Finding, per: _Per) -> int:
    if per == "step":
        return next((t.steps or 1 for t in found.timelines if t.file == finding.file), 1)
    if per == "launch":
        own = [k for k in found.kernels if (k.name, k.file) == (finding.subject, finding.file)]
        return sum(kernel.launches for kernel in own) or 1
    return 1


def _weight(findings: Sequence[Finding], others: Sequence[Finding]) -> float:
    """Without times: their share of the profile if both sides have one, or else their number."""
    if any(finding.saving_share is None for finding in (*findings, *others)):
        return len(findings)
    return sum(finding.saving_share or 0 for finding in findings)


def _breakdown(before: Diagnosis, now: Diagnosis) -> Iterator[Change]:
    stepped = _stepped(before, now)
    timelines = bool(before.timelines and now.timelines)
    old, new = (_parts(side, stepped) if timelines else _run_time(side) for side in (before, now))
    if not old or not new:
        return
    least = SLIGHT * max(old[TOTAL], new[TOTAL])
    for part in old | new:
        was, left = old.get(part, 0.0), new.get(part, 0.0)
        yield Change(
            kind="time",
            subject=part,
            state=_state(was, left, least),
            before_us=was,
            after_us=left,
            per="step" if stepped else None,
        )


def _parts(found: Diagnosis, stepped: bool) -> dict[str, float]:
    parts: dict[str, float] = defaultdict(float)
    for timeline in found.timelines:
        repeats = len(found.timelines) * (timeline.steps or 1 if stepped else 1)
        for part, time in {TOTAL: timeline.wall_us, **timeline.breakdown_us}.items():
            parts[part] += time / repeats
    return parts


def _run_time(found: Diagnosis) -> dict[str, float]:
    times = [run.wall_us for run in found.cpu if run.wall_us]
    return {TOTAL: sum(times) / len(times)} if times else {}


def _kernels(before: Diagnosis, now: Diagnosis) -> list[Change]:
    """Those that move the most time come first."""
    (old, old_launches), (new, launches) = _launch_times(before), _launch_times(now)
    if not old or not new:
        return []

    def moved(name: str) -> float:
        return abs(new.get(name, 0) - old.get(name, 0)) * (launches[name] or old_launches[name])

    return [
        Change(
            kind="kernel",
            subject=name,
            state=_state(old.get(name), new.get(name)),
            before_us=old.get(name),
            after_us=new.get(name),
            per="launch",
        )
        for name in sorted(old | new, key=moved, reverse=True)
    ]


def _launch_times(found: Diagnosis) -> tuple[dict[str, float], Counter[str]]:
    times: dict[str, float] = defaultdict(float)
    launches: Counter[str] = Counter()
    for kernel in found.kernels:
        if kernel.time_us is not None and kernel.launches > 0:
            times[kernel.name] += kernel.time_us
            launches[kernel.name] += kernel.launches
    return {name: time / launches[name] for name, time in times.items()}, launches
