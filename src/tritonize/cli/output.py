"""Results go to stdout, and progress to stderr."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.text import Text

_QUIET_SECONDS = 2


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere a line for each step."""
    console = Console(stderr=True, highlight=False)
    if not console.is_terminal:
        yield lambda step: console.print(Text(f"{step}..."), soft_wrap=True)
        return
    with console.status("Starting") as status:
        yield lambda step: status.update(Text(step))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Takes a step and the share of it that is done. Nothing shows before the first call.

    A bar on a terminal; elsewhere a line for each quarter of a slow step.
    """
    console = Console(stderr=True, highlight=False)
    with contextlib.ExitStack() as stack:
        draw: Callable[[str, float], None] | None = None

        def report(step: str, share: float) -> None:
            nonlocal draw
            draw = draw or (_bar(console, stack) if console.is_terminal else _quarters(console))
            draw(step, share)

        yield report


def _bar(console: Console, stack: contextlib.ExitStack) -> Callable[[str, float], None]:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = stack.enter_context(Progress(*columns, console=console, transient=True))
    task = bar.add_task("", total=1)
    # A task that reaches its total stops its clock, and more steps may follow.
    return lambda step, share: bar.update(task, description=step, completed=min(share, 0.99))


def _quarters(console: Console) -> Callable[[str, float], None]:
    said: dict[str, tuple[int, float]] = {}

    def say(step: str, share: float) -> None:
        quarter, now = min(int(share * 4), 3), time.monotonic()
        last, then = said.get(step, (-1, -math.inf))
        if quarter > last and now - then >= _QUIET_SECONDS:
            said[step] = quarter, now
            line = f"{step}... {f'{share:.0%}' * (quarter > 0)}".strip()
            console.print(Text(line), soft_wrap=True)

    return say


def _fields(record: BaseModel) -> Any:
    try:
        return json.loads(record.model_dump_json())
    except ValueError:  # a name that is no valid Unicode, which only `json` can escape
        return json.loads(json.dumps(record.model_dump()), parse_constant=lambda _: None)


def show(record: BaseModel, report: Iterable[RenderableType], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"schema": 1, **_fields(record)}, indent=2))
        return
    console = Console(highlight=False, markup=False)
    for part in report:
        console.print(part, soft_wrap=isinstance(part, Text))
