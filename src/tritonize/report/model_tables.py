"""A comparison of models, as the terminal and the page word it."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted, percent
from tritonize.report.columns import Columns
from tritonize.report.models import LEGEND, ModelComparison, Score
from tritonize.report.wording import factor, printable


def out_of(count: int | None, score: Score) -> str:
    return "-" if count is None or not score.problems else f"{count:,}/{score.problems:,}"


def tokens(count: int, score: Score) -> str:
    return "-" if score.first_try is None else f"{'~' * score.estimated}{count:,}"


def replies_of(score: Score) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in score.replies.items())


def models_report(comparison: ModelComparison) -> Iterator[RenderableType]:
    where = f"on {comparison.device}" if comparison.timed else "without a GPU"
    yield Text(printable(f"Models {where}, over {counted(comparison.problems, 'problem')}"), "bold")
    yield _correctness(comparison)
    if comparison.timed:
        for index, baseline in enumerate(next(s.against for s in comparison.scores if s.against)):
            yield from ("", _speed(comparison, index, baseline.baseline))
    yield from ("", _patterns(comparison), "")
    for score in comparison.scores:
        if score.replies:
            yield Text(printable(f"Replies of {score.contender}: {replies_of(score)}."))
    yield from (Text(printable(note), "yellow") for note in comparison.notes)
    yield Text(LEGEND + " Nothing was timed." * (not comparison.timed), "dim")


def _correctness(comparison: ModelComparison) -> Columns:
    round_one = ["first round"] * comparison.sampled
    table = Columns("correct", ["first try", *round_one, "after repair", "tokens in", "out"])
    for score in comparison.scores:
        counts = [score.first_try, *[score.first_round] * comparison.sampled, score.correct]
        table.add(
            printable(score.contender),
            *(out_of(count, score) for count in counts),
            tokens(score.input_tokens, score),
            tokens(score.output_tokens, score),
        )
    return table


def _speed(comparison: ModelComparison, index: int, baseline: str) -> Columns:
    table = Columns(f"against {baseline}", ["fast_1", "fast_1.2", "won/tied/lost", "geomean"])
    for score in comparison.scores:
        for row in score.against[index : index + 1]:
            table.add(
                printable(score.contender),
                percent(row.fast_1),
                percent(row.fast_1_2),
                f"{row.wins}/{row.ties}/{row.losses}",
                f"{factor(row.geomean)} of {row.compared}" if row.compared else "-",
            )
    return table


def _patterns(comparison: ModelComparison) -> Columns:
    table = Columns("by pattern", ["first try", "after repair", *["fast_1"] * comparison.timed])
    for pattern in comparison.patterns:
        table.add(printable(pattern.name))
        for score in pattern.scores:
            fast = percent(score.against[0].fast_1 if score.against else None)
            table.add(
                printable(f"  {score.contender}"),
                out_of(score.first_try, score),
                out_of(score.correct, score),
                *[fast] * comparison.timed,
            )
    return table
