"""Put studied launches to the kernels' rules, add what only addresses show, and rank by time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritonize.doctor.diagnose import joined
from tritonize.doctor.kernels.examine import examine_kernels
from tritonize.doctor.kernels.model import LEAST_SAVING_US
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.kernels.rules import RULES
from tritonize.doctor.profile import Profile
from tritonize.doctor.source.blame import Blame, blames_of
from tritonize.doctor.source.chips import Chip
from tritonize.doctor.source.cures import savings_us
from tritonize.doctor.source.estimate import Case, estimate
from tritonize.doctor.source.filling import kernel_of, merged
from tritonize.doctor.source.study import Study
from tritonize.records.diagnosis import Access, Diagnosis, Finding

_LEAST_GAIN = 0.2
"""Twice what counters need, since these are estimates."""
_LEAST_GAINS = {"re-reads": 0.5}
"""Every tiled product reads its operands many times, and the caches' rates are least certain."""
_HARMLESS_SPILL_BYTES = 64
# Counters' rules judge a kernel as a whole, and so can miss these or cannot tell them apart.
_BY_LINE = ("uncoalesced", "narrow-loads", "cache-misses", "no-tensor-cores", "re-reads")
_CAUSES = {"re-reads": ("no-tensor-cores", "cache-misses"), "memory-latency": ("no-tensor-cores",)}
_ADVICE = {rule.id: rule.triton for rule in RULES}


def judge(
    studies: Sequence[Study], counters: Sequence[Kernel | None], chip: Chip, file: str
) -> Diagnosis:
    """`counters` has what was measured of each study, if anything."""
    parts = [_judged(*pair, chip, file) for pair in zip(studies, counters, strict=True)]
    found = joined(parts)
    total_us = sum(kernel.time_us or 0 for kernel in found.kernels)
    # A kernel that is launched at several sizes has each fault once.
    once: dict[tuple[str, str, str | None], Finding] = {}
    for finding in found.findings:
        first = once.setdefault(key := (finding.rule, finding.subject, finding.location), finding)
        saving = (first.saving_us or 0) + (finding.saving_us or 0) * (first is not finding)
        share = saving / total_us if saving and total_us else None
        once[key] = first.model_copy(update={"saving_us": saving or None, "saving_share": share})
    return joined([found.model_copy(update={"findings": list(once.values())})])


def _judged(study: Study, counters: Kernel | None, chip: Chip, file: str) -> Diagnosis:
    case = Case(study, study.work, chip) if study.work else None
    blames = blames_of(case) if case else {}
    kernel = kernel_of(study, chip)
    kernel = merged(kernel, counters) if counters else kernel
    kernel = replace(kernel, sites={rule: blame.site for rule, blame in blames.items()})
    ruled = examine_kernels([Profile("Triton source", file, [kernel])])
    findings = {finding.rule: finding for finding in ruled.findings}
    if case and counters and counters.time_us:
        findings = _measured(findings, case, blames, counters.time_us, file)
    elif case:
        findings = _estimated(findings, case, blames, file)
    elif study.spill_bytes < _HARMLESS_SPILL_BYTES and not counters:
        findings.pop("spills", None)
    is_estimate = {"estimated": case is not None and counters is None}
    return Diagnosis(
        findings=list(findings.values()),
        kernels=[summary.model_copy(update=is_estimate) for summary in ruled.kernels],
        accesses=list(_accesses(study)),
    )


def _estimated(
    ruled: dict[str, Finding], case: Case, blames: dict[str, Blame], file: str
) -> dict[str, Finding]:
    """The rules say what may be wrong, and the estimate of each cure says what that costs."""
    worth = _worth_fixing(case)
    found = {}
    for rule, saving in worth.items():
        saving *= case.study.launches
        if rule in blames and (rule in ruled or rule in _BY_LINE):
            found[rule] = _finding(rule, blames[rule], case.study, saving, file)
        elif rule in ruled:
            found[rule] = ruled[rule].model_copy(update={"saving_us": saving})
    return {rule: found[rule] for rule in found if found.keys().isdisjoint(_CAUSES.get(rule, ()))}


def _measured(
    ruled: dict[str, Finding], case: Case, blames: dict[str, Blame], time_us: float, file: str
) -> dict[str, Finding]:
    """The counters' findings stand. A cure adds one only if the measured time leaves room."""
    found, expected_us = dict(ruled), estimate(case).time_us
    worth = _worth_fixing(case)
    if "narrow-loads" in blames and "uncoalesced" not in worth and "uncoalesced" in found:
        # Narrow accesses under a wide layout look scattered to the counters.
        saving = found.pop("uncoalesced").saving_us or 0.0
        rule = "narrow-loads"
        found[rule] = _finding(rule, blames[rule], case.study, saving, file)
    for rule in _BY_LINE:
        if rule in found and rule in blames and blames[rule].advice:
            found[rule] = found[rule].model_copy(update={"advice": blames[rule].advice})
        is_explained = not found.keys().isdisjoint((rule, *_CAUSES.get(rule, ())))
        if rule in worth and rule in blames and not is_explained:
            cured_us = expected_us - worth[rule]
            saving = min(time_us - cured_us, time_us * worth[rule] / expected_us)
            if _is_worth(rule, saving, time_us):
                saving *= case.study.launches
                found[rule] = _finding(rule, blames[rule], case.study, saving, file)
    if "narrow-loads" in found:
        found.pop("memory-latency", None)
    return found


def _worth_fixing(case: Case) -> dict[str, float]:
    time_us = estimate(case).time_us
    return {rule: us for rule, us in savings_us(case).items() if _is_worth(rule, us, time_us)}


def _is_worth(rule: str, saving_us: float, time_us: float) -> bool:
    return saving_us >= max(_LEAST_GAINS.get(rule, _LEAST_GAIN) * time_us, LEAST_SAVING_US)


def _finding(rule: str, blame: Blame, study: Study, saving_us: float, file: str) -> Finding:
    return Finding(
        rule=rule,
        subject=study.compiled.name,
        evidence=blame.evidence,
        advice=blame.advice or _ADVICE[rule],
        saving_us=saving_us or None,
        file=file,
        location=blame.site.location,
    )


def _accesses(study: Study) -> Iterator[Access]:
    for flow in study.work.flows if study.work else ():
        yield Access(
            kernel=study.compiled.name,
            location=flow.site.location,
            text=flow.site.text,
            kind=flow.kind,
            bits=flow.bits,
            sector_use=flow.sector_use,
            moved_bytes=round(flow.request_bytes),
            reread_bytes=round(flow.reread) if flow.reread > flow.used / 100 else 0,
            itemsize=flow.itemsize,
            offsets=flow.offsets,
        )
