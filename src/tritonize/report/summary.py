"""Many problems in a few figures: the share correct, fast_p and geometric means."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pydantic import Field
from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted, percent
from tritonize.records.measurement import AUTOTUNED, BASELINES, Measurement
from tritonize.records.timing import COMPILED, EAGER, Record
from tritonize.report.columns import Columns
from tritonize.report.contests import (
    Contest,
    Entry,
    contenders_of,
    contests_by_device,
    time_of,
    verdict_of,
)
from tritonize.report.model_tables import models_report
from tritonize.report.models import ModelComparison, models_on
from tritonize.report.scores import Against, against
from tritonize.report.wording import factor, printable

LEGEND = (
    "fast_p is the share of all problems that are correct and more than p times as fast in device "
    "time; a tie is no win. A geometric mean covers only the correct problems in which both sides "
    "have a trusted time."
)


class Standing(Record):
    """One candidate over all the problems of one device. A problem is a case: one set of inputs."""

    device: str
    contender: str
    problems: int
    correct: int
    share_correct: float
    failures: dict[str, int]
    """The problems that can enter no mean, by cause. "flagged" and "not timed" are correct."""
    against: list[Against]
    """Empty where there was no GPU to time on."""
    disturbed: int = 0
    """The problems that were timed on crowded cores, or beside another process on the GPU."""


class Summary(Record):
    standings: list[Standing]
    models: list[ModelComparison] = Field(default_factory=list)
    """One for each device on which language models took part."""


class Reported(Summary):
    """What `tritonize report` read and wrote."""

    measurements: int
    output: str | None
    csv: str | None
    warnings: list[str]


def summarize(measurements: Sequence[Measurement]) -> Summary:
    """Pass every record: the newest count, each against the baselines of its own run."""
    devices = contests_by_device(measurements).items()
    return Summary(
        standings=[standing for device in devices for standing in standings_of(*device)],
        models=[models for device in devices if (models := models_on(*device))],
    )


def standings_of(device: str, contests: Sequence[Contest]) -> list[Standing]:
    names = contenders_of(contests)
    baselines = [EAGER, COMPILED] + [AUTOTUNED] * (AUTOTUNED in names)
    entered: dict[str, list[Entry]] = {name: [] for name in names}
    for contest in contests:
        for name, entry in contest.entries.items():
            if not entry.record.unanswered:
                entered[name].append(entry)
    # A model is judged on what it answered: a provider's failure is no wrong kernel.
    return [
        _standing(device, own, len(own if own[0].record.llm else contests), baselines)
        for name, own in entered.items()
        if own and name not in BASELINES
    ]


def _standing(device: str, entries: list[Entry], problems: int, baselines: list[str]) -> Standing:
    correct = [entry for entry in entries if verdict_of(entry.record) == "correct"]
    failures = Counter(filter(None, (_failure(entry.record) for entry in entries)))
    if len(entries) < problems:
        failures["missing"] = problems - len(entries)
    timed = entries[0].record.machine.kind != "none"
    return Standing(
        device=device,
        contender=entries[0].record.contender,
        problems=problems,
        correct=len(correct),
        share_correct=len(correct) / problems,
        failures=dict(failures.most_common()),
        against=[against(name, correct, problems) for name in baselines] if timed else [],
        disturbed=sum(entry.record.disturbed for entry in entries),
    )


def _failure(record: Measurement) -> str | None:
    if (verdict := verdict_of(record)) in ("wrong", "unverifiable"):
        return verdict
    if record.checked != "correct":
        return "failed" if record.gap else "unchecked"
    if record.flags:
        return "flagged"
    return None if time_of(record) or record.machine.kind == "none" else "not timed"


def failures_of(standing: Standing) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in standing.failures.items())


def summary_report(summary: Summary) -> Iterator[RenderableType]:
    compared = {
        (m.device, score.contender, score.problems) for m in summary.models for score in m.scores
    }
    standings = [
        s for s in summary.standings if (s.device, s.contender, s.problems) not in compared
    ]
    if not (standings or summary.models):
        yield Text("There is no candidate to summarise.")
    for index, standing in enumerate(standings):
        if index:
            yield ""
        where = f"on {standing.device}" if standing.against else "without a GPU"
        yield Text.assemble(
            (printable(f"{standing.contender} {where}: "), "bold"),
            f"{standing.correct:,} of {counted(standing.problems, 'problem')} correct "
            f"({percent(standing.share_correct)}).",
        )
        if standing.failures:
            yield Text(f"Counted as failures: {failures_of(standing)}.", "yellow")
        if standing.disturbed:
            problems = counted(standing.disturbed, "problem")
            yield Text(f"Other work shared the device, and may spoil {problems}.", "yellow")
        yield _table(standing) if standing.against else Text("Nothing was timed.")
    for index, models in enumerate(summary.models):
        if index or standings:
            yield ""
        yield from models_report(models)
    if any(standing.against for standing in summary.standings):
        yield from ("", Text(LEGEND, "dim"))


def _table(standing: Standing) -> Columns:
    table = Columns("against", ["fast_1", "fast_1.2", "won/tied/lost", "geomean", "wall geomean"])
    for row in standing.against:
        table.add(
            row.baseline,
            percent(row.fast_1),
            percent(row.fast_1_2),
            f"{row.wins}/{row.ties}/{row.losses}",
            f"{factor(row.geomean)} of {row.compared}" if row.compared else "-",
            f"{factor(row.wall_geomean)} of {row.wall_compared}" if row.wall_compared else "-",
        )
    return table
