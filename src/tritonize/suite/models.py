"""Language models as contenders: each gets a task of its own for every problem."""

import os
import re
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tritonize.errors import InputError
from tritonize.llm.transcript import short_hash, source_of
from tritonize.search.generators import generators_from
from tritonize.suite.folder import MODELS
from tritonize.suite.isolation import Watch
from tritonize.suite.lanes import Lane
from tritonize.suite.local import Perform
from tritonize.suite.perform import not_run
from tritonize.suite.task import Result, Task, Writer

_FAILURES_IN_A_ROW = 3


def writers_from(
    llms: Sequence[str],
    commands: Sequence[str],
    output: Path,
    rounds: int | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
) -> list[Writer]:
    """Raises InputError for a bad name or limit, or a missing key. Nothing is asked."""
    limits = rounds, samples, max_tokens
    named = [*((llm, None) for llm in llms), *((None, command) for command in commands)]
    if not named:
        generators_from(None, None, None, None, *limits)  # It refuses limits without a model.
        return []
    from tritonize.llm.providers import REPLY_SECONDS, connect

    writers: dict[str, Writer] = {}
    for llm, command in named:
        generators = generators_from(llm, command, "llm", None, *limits)
        model = connect(llm, command)
        model.close()
        identity = source_of(model)
        # Many commands start with the same program, and the rest of one may be secret.
        name = model.name if command is None else f"{model.name}-{identity[:6]}"
        if name in writers:
            raise InputError(f"{name} is named twice. For more replies, give --samples.")
        folder = output.absolute() / MODELS / _folder_name(name)
        seconds = float(os.environ.get("TRITONIZE_REPLY_SECONDS", "").strip() or REPLY_SECONDS)
        writers[name] = Writer(name, identity, generators, folder, seconds)
    return list(writers.values())


def with_writers(tasks: Sequence[Task], writers: Sequence[Writer]) -> list[Task]:
    """Problem by problem, so that a suite which is cut short has compared all on the same ones."""
    return [replace(task, writer=writer) for task in tasks for writer in (None, *writers)]


def giving_up(perform: Perform) -> Perform:
    """A provider that keeps failing, as with a wrong key, is not tried on every problem."""
    failures: Counter[str] = Counter()
    lock = threading.Lock()

    def performing(task: Task, lane: Lane, watch: Watch) -> Result:
        if task.writer is None:
            return perform(task, lane, watch)
        if failures[task.contender] >= _FAILURES_IN_A_ROW:
            cause = f"Not asked, since its provider failed {_FAILURES_IN_A_ROW} times in a row."
            return not_run(task, lane, watch, cause)
        result = perform(task, lane, watch)
        effort = result.entrant.llm
        with lock:
            if effort and effort.stopped == "provider" and not effort.replies:
                failures[task.contender] += 1
            else:
                failures[task.contender] = 0
        return result

    return performing


def _folder_name(name: str) -> str:
    """Readable, and different for any two names."""
    plain = name.replace(":", "-", 1)
    safe = re.sub(r"[^\w.-]", "-", plain, flags=re.ASCII)[:100]
    return safe if safe == plain else f"{safe}-{short_hash(name)[:6]}"
