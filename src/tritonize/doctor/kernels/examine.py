"""Put every launch to the rules, and give one finding for each kernel and rule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from tritonize.doctor.kernels.merging import Group, grouped
from tritonize.doctor.kernels.metrics import collecting_command
from tritonize.doctor.kernels.model import Fault, NotMeasuredError, is_worth_fixing, saving_us
from tritonize.doctor.kernels.names import origin
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.kernels.rules import RULES, Rule
from tritonize.doctor.profile import Profile
from tritonize.records.diagnosis import Diagnosis, Finding, KernelSummary, Unmeasured

_LEVELS: dict[Literal["shared", "L1", "L2", "DRAM"], str] = {
    "shared": "shared_traffic_bytes",
    "L1": "l1_bytes",
    "L2": "l2_bytes",
    "DRAM": "dram_bytes",
}

_Rank = tuple[float, float, float]


def examine_kernels(profiles: Sequence[Profile]) -> Diagnosis:
    groups = grouped(profiles)
    best: dict[tuple[Group, str], tuple[_Rank, Finding]] = {}
    unmeasured: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for group in groups:
        # A collective keeps to a few SMs on purpose, and its time is spent waiting for others.
        if group.name.removeprefix("void ").startswith("nccl"):
            continue
        verdicts = [_judged(launch) for launch in group.launches]
        for rank, finding in _findings(group, [faults for faults, _ in verdicts]):
            key = group.twin or group, finding.rule
            if key not in best or rank > best[key][0]:
                best[key] = rank, finding
        missing = tuple(r.id for r in RULES if all(r.id in lacking for _, lacking in verdicts))
        if missing and not group.twin:
            unmeasured[group.file, missing].append(group.name)
    ranked = sorted(best.values(), key=lambda pair: pair[0], reverse=True)
    return Diagnosis(
        findings=[finding for _, finding in ranked],
        not_measured=[
            Unmeasured(rules=[*rules], subjects=names, command=collecting_command(rules), file=file)
            for (file, rules), names in unmeasured.items()
        ],
        kernels=sorted(
            (_summary(g) for g in groups if not g.twin or g.file_us),
            key=lambda s: -(s.time_us or 0),
        ),
    )


def _judged(launch: Kernel) -> tuple[dict[str, Fault], set[str]]:
    """Its faults by rule, and the rules that lack a figure."""
    faults: dict[str, Fault] = {}
    lacking = set()
    for rule in RULES:
        if not faults.keys().isdisjoint(rule.causes):
            continue
        try:
            fault = rule.judge(launch)
        except NotMeasuredError:
            if rule.id not in launch.cleared:
                lacking.add(rule.id)
            continue
        if fault and is_worth_fixing(launch, fault):
            faults[rule.id] = fault
    return faults, lacking


def _findings(group: Group, verdicts: list[dict[str, Fault]]) -> Iterator[tuple[_Rank, Finding]]:
    for rule in RULES:
        pairs = zip(group.launches, verdicts, strict=True)
        if found := [(launch, faults[rule.id]) for launch, faults in pairs if rule.id in faults]:
            yield _finding(group, rule, found)


def _rank(launch: Kernel, fault: Fault) -> _Rank:
    return saving_us(launch, fault) or 0.0, fault.gain or 0.0, fault.size


def _finding(group: Group, rule: Rule, found: list[tuple[Kernel, Fault]]) -> tuple[_Rank, Finding]:
    worst, fault = max(found, key=lambda pair: _rank(*pair))
    saving = sum((saving_us(k, each) or 0.0) * k.launches for k, each in found) or None
    evidence, site, whose = fault.evidence, worst.sites.get(rule.id), origin(worst)
    faulty, launches = sum(k.launches for k, _ in found), sum(k.launches for k in group.launches)
    if site and site.text:
        evidence += f" Most of it is at `{site.text}`."
    if group.file_us and launches > 1:
        evidence += f" Seen in {faulty:,} of {launches:,} launches."
    finding = Finding(
        rule=rule.id,
        subject=group.name,
        evidence=evidence,
        advice=fault.first if fault.first and whose != "library" else getattr(rule, whose),
        saving_us=saving,
        saving_share=saving / group.file_us if saving and group.file_us else None,
        file=group.file,
        location=site.location if site else worst.location,
    )
    return (saving or 0.0, *_rank(worst, fault)[1:]), finding


def _summary(group: Group) -> KernelSummary:
    def mean(name: str, by_time: bool = False) -> float | None:
        pairs = [
            (value, k.launches * ((k.time_us or 1.0) if by_time else 1.0))
            for k in group.launches
            if (value := getattr(k, name)) is not None
        ]
        total = sum(weight for _, weight in pairs)
        return sum(value * weight for value, weight in pairs) / total if total else None

    launches, each_us = sum(k.launches for k in group.launches), mean("time_us")
    registers = [int(k.registers) for k in group.launches if k.registers is not None]
    occupancy = mean("occupancy", by_time=True)
    return KernelSummary(
        name=group.name,
        file=group.file,
        # ptxas lists a kernel once for each architecture, which are not launches.
        launches=launches if any(k.blocks or k.time_us for k in group.launches) else 1,
        time_us=None if each_us is None else each_us * launches,
        compute_share=mean("compute_share", by_time=True),
        dram_share=mean("dram_share", by_time=True),
        occupancy=mean("occupancy_limit") if occupancy is None else occupancy,
        registers=max(registers, default=None),
        flops=mean("flops"),
        peak_flops_per_second=mean("peak_flops_per_second", by_time=True),
        peak_dram_bytes_per_second=mean("peak_dram_bytes_per_second", by_time=True),
        traffic_bytes={
            level: moved for level, name in _LEVELS.items() if (moved := mean(name)) is not None
        },
    )
