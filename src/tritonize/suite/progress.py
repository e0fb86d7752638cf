"""Progress on stderr: a line for each result and, on a terminal, the tasks in flight."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from tritonize.records.timing import COMPILED, EAGER
from tritonize.report.contests import Entry
from tritonize.report.wording import factor, microseconds, printable, shortened
from tritonize.suite.task import Result, Task

_LONGEST_CAUSE = 160


class Progress:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._lock = threading.Lock()
        self._steps: dict[str, str] = {}
        self._done = self._total = 0

    @contextlib.contextmanager
    def counting(self, done: int, total: int) -> Iterator[None]:
        self._done, self._total = done, total
        live = Live(
            console=self._console, get_renderable=self._view, transient=True, refresh_per_second=2
        )
        with live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def step(self, task: Task, step: str) -> None:
        with self._lock:
            self._steps[task.label] = step

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def finished(self, result: Result) -> None:
        self.step(result.task, "")
        self._done += 1
        self.note(f"[{self._done}/{self._total}] {result.task.label}: {outcome_of(result)}")

    def _view(self) -> Group:
        with self._lock:
            lines = [printable(f"  {name}: {step}") for name, step in self._steps.items() if step]
        bar = ProgressBar(self._total, self._done, width=40)
        return Group(bar, *(Text(line, "dim", no_wrap=True) for line in ["", *lines]))


def outcome_of(result: Result) -> str:
    """One line."""
    entrant = result.entrant
    if result.failure:
        word: str = entrant.checked if entrant.checked in ("wrong", "unverifiable") else "failed"
        word = "no answer" if entrant.unanswered else word
        cause = shortened(result.failure.strip().partition("\n")[0], _LONGEST_CAUSE)
        return cause if cause.lower().startswith(word) else f"{word}. {cause}"
    parts = ["correct"]
    if entrant.llm:
        rounds = [reply.round for reply in entrant.llm.replies if reply.verdict == "correct"]
        parts = [f"correct in round {min(rounds, default=1)}"]
    if entrant.device_us:
        parts.append(f"{microseconds(entrant.device_us.median)} us")
    entry = Entry(entrant, {record.contender: record for record in result.run})
    for baseline in (EAGER, COMPILED):
        if ratio := entry.speedup(baseline):
            parts.append(f"{factor(ratio.value)} {baseline}" + " (tie)" * (ratio.outcome == "tie"))
    if entrant.torch_ops:
        parts.append(f"leaves {', '.join(entrant.torch_ops)} to PyTorch")
    return ", ".join(parts)
