"""Put each run on the CPU to the rules."""

from collections.abc import Sequence

from tritonize.doctor.cpu.record import CpuRun, ratio
from tritonize.doctor.cpu.rules import RULES, UNKNOWN, Fault
from tritonize.doctor.profile import Profile
from tritonize.records.diagnosis import CpuSummary, Diagnosis, Finding, Unmeasured

SHORTEST_US = {"perf": 10e3, "vtune": 100e3}
"""Below this, counts are of the program's start, and VTune has too few samples."""
SMALLEST_SAVING = 0.02


def examine_cpu(profiles: Sequence[Profile]) -> Diagnosis:
    found = Diagnosis()
    for profile in profiles:
        _examine(profile, found)
    return found


def _examine(profile: Profile, found: Diagnosis) -> None:
    unknown: dict[str, list[CpuRun]] = {}
    by_function = set()
    for run in profile.cpu:
        figures = _figures(run)
        found.cpu.append(
            CpuSummary(name=run.name, file=profile.file, wall_us=run.wall_us, figures=figures)
        )
        is_function = run.whole_cpu_us is not None
        time_us = run.whole_cpu_us or run.cpu_us or run.wall_us
        if time_us is not None and time_us < SHORTEST_US[run.tool]:
            if not is_function:
                found.notes.append(
                    f"{run.name} used the CPU for {time_us / 1e3:.3g} ms, too little to judge. "
                    "Give it a second or more of work."
                )
            continue
        for name, rule in RULES.items():
            verdict = rule.judge(run)
            if verdict is UNKNOWN and not is_function:
                unknown.setdefault(name, []).append(run)
            elif verdict is not UNKNOWN and is_function and name != "thread-imbalance":
                by_function.add(name)
            if isinstance(verdict, Fault):
                finding = _finding(name, verdict, run, profile.file)
                if finding.saving_share is None or finding.saving_share >= SMALLEST_SAVING:
                    found.findings.append(finding)
    gaps: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name, runs in unknown.items():
        if name not in by_function:
            command = getattr(RULES[name], runs[0].tool)
            gaps.setdefault((command, tuple(run.name for run in runs)), []).append(name)
    found.not_measured.extend(
        Unmeasured(rules=rules, subjects=list(subjects), command=command, file=profile.file)
        for (command, subjects), rules in gaps.items()
    )
    if any(run.counters_missing for run in profile.cpu):
        found.notes.append(
            "perf could not count the CPU's own events. Profile on bare metal, or in a virtual "
            "machine that exposes the counters."
        )


def _finding(rule: str, fault: Fault, run: CpuRun, file: str) -> Finding:
    evidence, share, time_us = fault.evidence, fault.share, run.wall_us or run.cpu_us
    if run.hottest and rule != "thread-imbalance":
        evidence += f" The hottest function is {run.hottest}."
    if share is not None:
        share = min(share, 1.0)
        if rule != "thread-imbalance" and run.cpu_us:
            time_us = min(time_us or run.cpu_us, run.cpu_us)  # No fix shortens its sleep.
    saving_us = None if share is None or time_us is None else share * time_us
    overall = ratio(saving_us, run.whole_cpu_us or run.wall_us)
    return Finding(
        rule=rule,
        subject=run.name,
        evidence=evidence,
        advice=fault.advice,
        saving_us=saving_us,
        saving_share=share if overall is None else overall,
        file=file,
    )


def _figures(run: CpuRun) -> dict[str, float]:
    shares = {
        "share of CPU time": ratio(run.cpu_us, run.whole_cpu_us),
        "branches missed": ratio(run.branch_misses, run.branches),
        "L1 loads missed": ratio(run.l1_misses, run.l1_loads),
        "last-level accesses missed": ratio(run.llc_misses, run.llc_accesses),
        "retiring": run.retiring,
        "front-end bound": run.front_end_bound,
        "bad speculation": run.bad_speculation,
        "back-end bound": run.back_end_bound,
        "memory bound": run.memory_bound,
        "vectorised": run.packed,
        "spinning": ratio(run.spin_us, run.cpu_us),
    }
    figures = {
        "CPU time (s)": ratio(run.cpu_us, 1e6),
        "CPUs used": run.cpus_used,
        "threads": run.threads,
        "instructions a cycle": run.ipc,
        **{f"{name} (%)": 100 * share for name, share in shares.items() if share is not None},
    }
    return {name: float(f"{value:.6g}") for name, value in figures.items() if value is not None}
