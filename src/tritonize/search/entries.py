"""One file's way through the rules, the checker and the timer, and which of several is best."""

import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonize.errors import TritonizeError
from tritonize.llm import feedback
from tritonize.measure.advice import benchmark_of
from tritonize.records.generated import Brief, Generator
from tritonize.records.measurement import Measurement, text_hash
from tritonize.records.optimization import Attempt, Result, TargetFit
from tritonize.records.timing import EAGER, TRITON
from tritonize.records.verdict import Failure, Verdict
from tritonize.search.adopting import UnfitError, adopted, parsed, trimmed, without_idle_imports
from tritonize.search.arena import Arena
from tritonize.search.rules import breach_in, excess_work

AT_ROOFLINE = 0.95


@dataclass(eq=False)
class Entry:
    attempt: Attempt
    code: str = ""
    """As its author wrote it."""
    source: str = ""
    """The file that was checked."""
    verdict: Verdict | None = None
    run: list[Measurement] = field(default_factory=list)
    fits: list[TargetFit] = field(default_factory=list)
    remark: str = ""
    """What its author is told."""
    rechecked: bool = False

    @property
    def correct(self) -> bool:
        return self.attempt.verdict == "correct"

    @property
    def ours(self) -> bool:
        return self.attempt.generator in ("compiler", "library")

    @property
    def timed(self) -> Measurement | None:
        return next((row for row in self.run if row.contender == TRITON and row.trusted), None)

    @property
    def at_roofline(self) -> bool:
        return self.correct and (self.attempt.share_of_bound or 0) >= AT_ROOFLINE

    def fail(self, result: Result, detail: str, remark: str = "") -> None:
        self.attempt.verdict, self.attempt.detail, self.remark = result, detail, remark or detail

    def take_times(self, run: list[Measurement]) -> None:
        self.run, attempt = run, self.attempt
        ours = self.timed
        attempt.device_us, attempt.wall_us = (ours.device_us, ours.wall_us) if ours else (None,) * 2
        attempt.share_of_bound = ours.share_of_bound if ours else None
        attempt.eager_us = next((row.device_us for row in run if row.contender == EAGER), None)


def unfinished(generator: Generator, label: str, **fields: Any) -> Attempt:
    """An attempt as it stands if nothing more is learnt of it."""
    detail = "Its check was interrupted."
    return Attempt(
        generator=generator, label=label, verdict="unverifiable", detail=detail, **fields
    )


def examine(entry: Entry, arena: Arena, brief: Brief, named: str | None = None) -> None:
    """Fill in all that is known of `entry.code`, which calls its function or class `named`."""
    path, attempt = arena.setting.spec.path, entry.attempt
    attempt.sha256 = text_hash(entry.code)
    stem, is_reply = path.stem if path else None, attempt.generator == "llm"
    breaching = functools.partial(breach_in, brief=brief, stem=stem, reply=is_reply)
    try:
        code = without_idle_imports(trimmed(entry.code), breaching)
        if breach := breaching(parsed(code)):
            return entry.fail("rejected", breach, f"It was rejected. {breach}")
        entry.source = adopted(code, brief, named)
    except UnfitError as error:
        return entry.fail("wrong", str(error))
    except RecursionError:  # Python's compiler goes deeper than its `ast` module can.
        return entry.fail("wrong", "An expression is too long to read. Split it into statements.")
    arena.prepare()
    arena.setting.progress(f"Checking {attempt.label}")
    _check(entry, arena, brief, arena.setting.seed)
    if entry.correct and arena.gpu:
        arena.setting.progress(f"Timing {attempt.label}")
        _time(entry, arena, brief, final=False)
    if not (entry.correct and entry.verdict):
        return
    entry.remark = "It is correct. Nothing was timed."
    if timed := entry.timed:
        findings = []
        if not entry.at_roofline:
            arena.prepare()  # The next file's workers start while the doctor works.
            findings = arena.findings(entry.source, brief.name)
        attempt.findings = list(dict.fromkeys(finding.rule for finding in findings))
        entry.remark = arena.told(feedback.of_timing(entry.verdict, timed, findings))


def confirm(entry: Entry, arena: Arena, brief: Brief) -> None:
    """Check it on a seed that it cannot have met, in a new process, and time it for the record."""
    setting, label = arena.setting, entry.attempt.label
    setting.progress(f"Checking {label} again, on fresh seeds")
    arena.prepare(final=True)
    fits = arena.port(entry.source, brief.name)
    _check(entry, arena, brief, setting.seed + 1000 + secrets.randbelow(2**30))
    entry.rechecked, entry.fits = True, fits()
    if not entry.correct:
        entry.attempt.detail = f"On fresh seeds: {entry.attempt.detail}"
    elif arena.gpu:
        setting.progress(f"Timing {label} beside eager and torch.compile")
        _time(entry, arena, brief, final=True)
    elif setting.keeps_records and entry.verdict is not None:
        entry.run = arena.time(entry.source, brief.name, entry.verdict, final=True)


def best_of(entries: Sequence[Entry]) -> Entry | None:
    """The fastest that is correct. A tie goes to the earlier, and ours come first."""
    best = None
    for entry in entries:
        if entry.correct and (best is None or _beats(entry, best)):
            best = entry
    return best


def _beats(entry: Entry, holder: Entry) -> bool:
    ours, theirs = entry.timed, holder.timed
    if ours and theirs:
        pair = [row.model_copy(update={"run": ""}) for row in (ours, theirs)]
        return benchmark_of(pair).matches[0].outcome == "faster"
    if ours or theirs:
        return bool(ours)
    return holder.verdict is not None and holder.ours and not holder.verdict.kernels


def _check(entry: Entry, arena: Arena, brief: Brief, seed: int) -> None:
    verdict, counted = arena.check(entry.source, brief.name, seed)
    if verdict.correct and not verdict.kernels:
        verdict = _turned_down(verdict, "It launches no Triton kernel.")
    elif verdict.correct and entry.attempt.generator == "llm":
        excess = excess_work(brief, verdict.torch_ops, counted)
        verdict = _turned_down(verdict, excess) if excess else verdict
    entry.verdict, entry.attempt.verdict, entry.attempt.detail = verdict, verdict.verdict, ""
    if not verdict.correct:
        first = verdict.failures[0]
        result: Result = "rejected" if first.check == "no-kernel" else verdict.verdict
        entry.fail(
            result, f"{first.check}: {first.detail}", arena.told(feedback.of_verdict(verdict))
        )


def _turned_down(verdict: Verdict, detail: str) -> Verdict:
    failures = [Failure(check="no-kernel", detail=detail)]
    return verdict.model_copy(update={"verdict": "wrong", "failures": failures})


def _time(entry: Entry, arena: Arena, brief: Brief, final: bool) -> None:
    assert entry.verdict is not None
    try:
        run, why = arena.time(entry.source, brief.name, entry.verdict, final), ""
    except TritonizeError as error:
        run, why = [], f"The worker that timed it failed: {arena.told(str(error))}"
    entry.take_times(run)
    if not entry.timed:
        for row in (row for row in run if row.contender == TRITON):
            why = arena.told(row.gap or " ".join(flag.detail for flag in row.flags))
        entry.fail("flagged", why, f"It passed the check, but its time does not count. {why}")
