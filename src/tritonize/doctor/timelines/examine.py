"""Put each timeline to the rules, and say where its time went."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tritonize.doctor.profile import Profile
from tritonize.doctor.timelines import breakdown as causes
from tritonize.doctor.timelines.breakdown import Breakdown, break_down
from tritonize.doctor.timelines.clocks import aligned
from tritonize.doctor.timelines.intervals import Cover, cover
from tritonize.doctor.timelines.record import Timeline, Total
from tritonize.doctor.timelines.rules import RULES
from tritonize.doctor.timelines.run import Run
from tritonize.doctor.timelines.summaries import SUMMARY_RULES
from tritonize.doctor.timelines.wording import Found
from tritonize.records.diagnosis import Diagnosis, Finding, Lane, TimelineSummary, Unmeasured
from tritonize.records.figures import duration

LANE_STEPS = 300
_WITH_TORCH = "tritonize doctor --with torch -- COMMAND"
_WITH_NSYS = "tritonize doctor --with nsys -- COMMAND"
_LANES = {
    "GPU kernels": (causes.COMPUTE,),
    "GPU copies": (causes.PAGEABLE, causes.UPLOADS, causes.COPIES),
    "Communication": (causes.COMMUNICATION,),
    "Page faults": (causes.FAULTS,),
    "Data loading": (causes.LOADER,),
    "Module loading": (causes.MODULES,),
    "Profiler": (causes.PROFILER,),
}
# What no rule cures, but the user should hear of when it is large.
_UNCLAIMED = {
    causes.HOST: "the host runs code that launches nothing. A Python or CPU profiler will name it",
    causes.ALLOCATION: "the host allocates or frees memory. Reuse buffers, and keep "
    "`torch.cuda.empty_cache()` out of the loop",
    causes.UPLOADS: "it receives copies. Send fewer bytes, from pinned memory, and keep what does "
    "not change on the GPU",
}


def examine_timelines(profiles: Sequence[Profile]) -> Diagnosis:
    parts = [
        _examine_events(file, timeline)
        if _has_events(timeline)
        else _examine_totals(file, timeline)
        for file, timeline in _runs(profiles)
    ]
    findings = [finding for part in parts for finding in part.findings]
    return Diagnosis(
        findings=sorted(findings, key=lambda finding: -(finding.saving_us or 0)),
        not_measured=[item for part in parts for item in part.not_measured],
        timelines=[item for part in parts for item in part.timelines],
        notes=[note for part in parts for note in part.notes],
    )


def _runs(profiles: Sequence[Profile]) -> list[tuple[str, Timeline]]:
    """`nsys stats -o NAME` writes each table to NAME_table.csv: those files are one run."""
    runs: list[tuple[str, Timeline]] = []
    for profile in profiles:
        if (new := profile.timeline) is None:
            continue
        for place, (file, old) in enumerate(runs):
            apart = old.reports and new.reports and not old.reports & new.reports
            if apart and _stem(file) == _stem(profile.file):
                fields = (field.name for field in dataclasses.fields(old))
                both = {name: getattr(old, name) or getattr(new, name) for name in fields}
                both["work_totals"] = _totals(old, new)
                both["reports"] = old.reports | new.reports
                runs[place] = file, Timeline(**both)
                break
        else:
            runs.append((profile.file, new))
    return runs


def _totals(old: Timeline, new: Timeline) -> list[Total]:
    return list({row.name: row for row in old.work_totals + new.work_totals}.values())


def _stem(file: str) -> tuple[Path, str]:
    name = Path(file).name
    return Path(file).parent, name.rpartition("cuda_")[0]


def _has_events(timeline: Timeline) -> bool:
    if timeline.reports:
        return bool(timeline.work)
    return any((timeline.work, timeline.calls, timeline.ops, timeline.ranges))


def _finding(rule: str, found: Found, file: str, whole: float) -> Finding:
    share = min(1.0, found.saving_us / whole) if found.saving_us and whole else None
    return Finding(rule=rule, file=file, saving_share=share, **dataclasses.asdict(found))


def _examine_totals(file: str, timeline: Timeline) -> Diagnosis:
    if not timeline.call_totals:
        timeline = dataclasses.replace(timeline, call_totals=timeline.calls.totals())
    found = [(name, each) for name, rule in SUMMARY_RULES.items() for each in rule(timeline)]
    unjudged = [name for name in RULES if name not in dict(found)]
    return Diagnosis(
        # Totals overlap and leave out the gaps, so there is no whole to take a share of.
        findings=[_finding(name, each, file, 0) for name, each in found],
        not_measured=[Unmeasured(rules=unjudged, subjects=[], command=_WITH_NSYS, file=file)],
    )


def _examine_events(file: str, timeline: Timeline) -> Diagnosis:
    timeline, ahead = aligned(timeline)
    run = Run(timeline)
    parts = break_down(run)
    notes = _notes(run, parts)
    if ahead:
        notes.append(
            f"the GPU's clock is {duration(abs(ahead))} off the host's, and was set by it."
        )
    findings = [
        _finding(name, found, file, parts.judged)
        for name, rule in RULES.items()
        for found in rule(run, parts)
    ]
    return Diagnosis(
        findings=findings,
        not_measured=_unmeasured(file, run, {finding.rule for finding in findings}),
        timelines=[_summary(file, run, parts)] if run.end > run.start else [],
        notes=[f"{Path(file).name}: {note}" for note in notes],
    )


def _unmeasured(file: str, run: Run, found: set[str]) -> list[Unmeasured]:
    timeline, command = run.timeline, _WITH_TORCH
    if not timeline.work:
        rules = [name for name in RULES if name != "data-loading" or not run.ranges["loader"]]
        # The user may have just run this very command, so it says what must be different.
        command = _WITH_TORCH if timeline.tool == "torch" else _WITH_NSYS
        command += "  # where it uses a GPU"
    elif not timeline.calls:
        rules, command = ["host-sync", "data-loading", "module-loading"], _WITH_NSYS
    else:
        rules = ["data-loading"] if not timeline.ops and not run.ranges["loader"] else []
    rules = [name for name in rules if name not in found]
    return [Unmeasured(rules=rules, subjects=[], command=command, file=file)] if rules else []


def _notes(run: Run, parts: Breakdown) -> list[str]:
    if not run.timeline.work:
        return [
            "it holds no work on a GPU, and the rules for a timeline judge only that. Record where "
            "the program uses a GPU. For code that runs on the CPU, use `--with perf`."
        ]
    notes = [
        f"the GPU idles for {duration(parts.time[cause])} of {duration(parts.judged)} while {what}."
        for cause, what in _UNCLAIMED.items()
        if parts.time[cause] > max(1000, parts.judged / 5)
    ]
    if run.start > run.first:
        loading = parts.covers[causes.MODULES].within(run.first, run.start)
        notes.append(
            f"the first {duration(run.start - run.first)} are start-up"
            + (f", with {duration(loading)} of module loading," if loading else "")
            + " and are left out."
        )
    if run.last - run.end > 1000:
        notes.append(f"the {duration(run.last - run.end)} after its loop are left out.")
    return notes


def _summary(file: str, run: Run, parts: Breakdown) -> TimelineSummary:
    calls = run.timeline.calls
    covers = {name: Cover() for name in _LANES}
    for name, members in _LANES.items():
        for cause in members:
            covers[name] |= parts.covers[cause]
    covers["Host launches"] = cover(calls, run.calls["launch"] + run.calls["graph"])
    covers["Host waits"] = Cover(sorted((w.end - w.length, w.end) for w in parts.waits))
    ranked = sorted(parts.time.items(), key=lambda item: -item[1])
    return TimelineSummary(
        file=file,
        device=run.timeline.device,
        wall_us=run.end - run.start,
        gpu_busy_us=parts.busy,
        steps=run.steps,
        breakdown_us={cause: time for cause, time in ranked if time > 1e-6},
        lanes=[
            Lane(name=name, busy=stretches.shares(run.start, run.end, LANE_STEPS))
            for name, stretches in covers.items()
            if stretches.within(run.start, run.end) > 0
        ],
    )
