"""The record and the file for a winner that is not ours, or for none."""

from collections.abc import Sequence

from tritonize.measure.advice import timing_of
from tritonize.records.generated import Brief
from tritonize.records.measurement import text_hash
from tritonize.records.optimization import ModelRun, Optimization, TargetFit
from tritonize.records.timing import TRITON
from tritonize.records.verdict import Failure, Verdict
from tritonize.search.arena import Arena, Setting
from tritonize.search.entries import Entry
from tritonize.search.outcome import Outcome, origin_of
from tritonize.search.writing import finished_foreign

_UNTIMED = "There is no GPU here, so nothing was timed."


def adoption(winner: Entry, setting: Setting, brief: Brief, run: ModelRun | None) -> Outcome:
    attempt = winner.attempt
    assert winner.verdict is not None
    record = _record(winner.verdict, brief, attempt.generator, "untimed", _UNTIMED)
    record.targets = [
        TargetFit(target=fit.target, fits=True, evidence="measured")
        if fit.target == brief.architecture
        else fit
        for fit in winner.fits
    ]
    if winner.timed:
        record.timed, record.timing = True, timing_of(winner.run)
        record.recommendation, record.reason = record.timing.recommendation, record.timing.reason
    author = f"The kernels are from {attempt.label}."
    if attempt.generator == "llm" and run:
        author = (
            f"Model-written: by {run.model}, in round {attempt.round}. Read it before you run it."
        )
    author += " It passed a second check, on fresh seeds." * winner.rechecked
    text = finished_foreign(winner.source, record, origin_of(setting.spec), author)
    theirs = {"source": text, "sha256": text_hash(text)}
    rows = [row.model_copy(update=theirs) if row.contender == TRITON else row for row in winner.run]
    return Outcome(text, record, rows)


def failure(entries: Sequence[Entry], arena: Arena, brief: Brief) -> Outcome:
    """With the last check that failed; or, where no code got that far, with why not."""
    tried = [entry for entry in entries if not entry.ours]
    failed = [x.verdict for x in tried if x.verdict is not None and not x.verdict.correct]
    if failed:
        verdict = failed[-1]
    elif unfit := [entry.attempt for entry in tried if entry.code and not entry.source]:
        verdict = Verdict(
            verdict="wrong", failures=[Failure(check="load", detail=unfit[-1].detail)]
        )
    else:
        why = tried[-1].attempt.detail if tried else "The model gave no reply."
        detail = f"No file could be checked and kept. {why}"
        verdict = Verdict(
            verdict="unverifiable", failures=[Failure(check="untested", detail=detail)]
        )
    rows = []
    if arena.setting.keeps_records:
        rows = arena.time("", "", verdict, final=True)
        gap = {"gap": verdict.summary()}
        rows = [row.model_copy(update=gap) if row.contender == TRITON else row for row in rows]
    generator = tried[-1].attempt.generator if tried else "llm"
    record = _record(verdict, brief, generator, "keep-pytorch", "Nothing passed the check.")
    return Outcome("", record, rows)


def choice(winner: Entry, entries: Sequence[Entry], gpu: bool) -> str:
    """How the winner was chosen, in a sentence or two."""
    count, label = sum(entry.correct for entry in entries), winner.attempt.label
    if count == 1:
        said = f"Chose {label}, the only correct one."
    elif gpu:
        said = f"Chose {label}: no other of the {count} correct ones is clearly faster."
    else:
        said = (
            f"Nothing was timed, so {label} was chosen as the first correct one with a kernel, in "
            "the order compiler, user, llm. --generator leaves some out."
        )
    if winner.ours:
        return said
    if winner.rechecked:
        return f"{said} It passed a second check, on fresh seeds."
    return f"{said} Its second check was interrupted."


def _record(
    verdict: Verdict, brief: Brief, generator: str, recommendation: str, reason: str
) -> Optimization:
    return Optimization.model_validate(
        {
            **dict(verdict),
            "name": brief.name,
            "generator": generator,
            "domain": [],
            "tuned": [],
            "timed": False,
            "timing": None,
            "recommendation": recommendation,
            "reason": reason,
            "seconds": 0.0,
        }
    )
