"""What a suite says at its end, as JSON and as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted
from tritonize.records.measurement import Checked, Effort
from tritonize.records.timing import Record
from tritonize.report.summary import Summary, summary_report
from tritonize.report.wording import printable, shortened
from tritonize.suite.task import Result

Ending = Literal["finished", "budget", "interrupted", "no-nodes"]

_MOST_NAMED = 10
_WHY_LEFT = {
    "budget": "The budget ran out",
    "interrupted": "Interrupted",
    "no-nodes": "The cluster lost its nodes",
}


class Problem(Record):
    name: str
    contender: str
    checked: Checked
    failure: str | None
    torch_ops: list[str]
    device_us: float | None
    output: str | None
    """The generated file."""
    llm: Effort | None

    @property
    def label(self) -> str:
        return f"{self.name} by {self.contender}" if self.llm else self.name

    @property
    def unanswered(self) -> bool:
        return bool(self.llm and self.llm.unanswered)

    @property
    def is_fault(self) -> bool:
        """A model's wrong kernel is a result of the comparison, and no fault in it."""
        return self.unanswered or bool(self.failure and not self.llm)

    @classmethod
    def of(cls, result: Result, file: Path | None) -> Self:
        entrant = result.entrant
        return cls(
            name=result.task.name,
            contender=entrant.contender,
            llm=entrant.llm,
            checked=entrant.checked,
            failure=result.failure,
            torch_ops=entrant.torch_ops,
            device_us=entrant.device_us.median if entrant.trusted and entrant.device_us else None,
            output=str(file) if file else None,
        )


class SuiteOutcome(Summary):
    problems: list[Problem]
    """Those that have a result, stored or new. The standings cover these."""
    resumed: int
    left: list[str]
    ending: Ending
    results: str
    report: str
    csv: str | None
    seconds: float

    @property
    def passed(self) -> bool:
        return not self.left and not any(problem.is_fault for problem in self.problems)


def suite_report(outcome: SuiteOutcome) -> Iterator[RenderableType]:
    if outcome.problems:
        yield from summary_report(outcome)
    if partial := [problem.label for problem in outcome.problems if _is_partial(problem)]:
        yield Text(f"Correct, with some ops left to PyTorch: {_some(partial)}.")
    faults = [problem for problem in outcome.problems if problem.is_fault]
    failures = [problem for problem in faults if not problem.unanswered]
    yield from _listed("Failures (--retry-failed runs them again):", failures)
    unanswered = [problem for problem in faults if problem.unanswered]
    yield from _listed("No answer (the same command tries again):", unanswered)
    written = ", ".join(filter(None, [outcome.results, outcome.csv]))
    yield Text(f"\nWrote {written} and {outcome.report} in {outcome.seconds:,.0f} s.")
    if outcome.left:
        starved = outcome.ending == "budget" and len(outcome.problems) == outcome.resumed
        advice = "Give it a larger budget" if starved else "Run the same command again"
        yield Text(
            f"{_WHY_LEFT[outcome.ending]} with {counted(len(outcome.left), 'problem')} left: "
            f"{_some(outcome.left)}. {advice} to go on.",
            "yellow",
        )


def _listed(heading: str, failures: list[Problem]) -> Iterator[Text]:
    if failures:
        yield Text(f"\n{heading}")
    for problem in failures[:_MOST_NAMED]:
        cause = shortened(str(problem.failure).strip().partition("\n")[0], 160)
        yield Text(printable(f"- {problem.label}: {cause}"))
    if len(failures) > _MOST_NAMED:
        yield Text(f"- and {len(failures) - _MOST_NAMED:,} more, which the page lists")


def _is_partial(problem: Problem) -> bool:
    return bool(problem.torch_ops) and not problem.failure


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return printable(", ".join(names[:_MOST_NAMED]) + more)
