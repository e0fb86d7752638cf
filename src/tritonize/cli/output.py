"""Results go to stdout, and progress to stderr."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.text import Text


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere a line for each step."""
    console = Console(stderr=True, highlight=False)
    if not console.is_terminal:
        yield lambda step: console.print(Text(f"{step}..."))
        return
    with console.status("Starting") as status:
        yield status.update


def show(record: BaseModel, report: Iterable[RenderableType], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"schema": 1, **json.loads(record.model_dump_json())}, indent=2))
        return
    console = Console(highlight=False, markup=False)
    for part in report:
        console.print(part, soft_wrap=isinstance(part, Text))
