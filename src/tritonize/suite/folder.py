"""A suite's folder: the stored runs, the generated files and the page."""

import contextlib
import fcntl
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tritonize.errors import InputError
from tritonize.records import store
from tritonize.records.measurement import BASELINES, Machine, Measurement
from tritonize.records.stamp import provenance
from tritonize.report.saving import require_replaceable
from tritonize.search.writing import write
from tritonize.suite.task import Result, Task

REPORT = "report.html"
KERNELS = "kernels"
MODELS = "models"

Run = list[Measurement]


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other suites out of it. The claim ends with this process."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give -o another folder.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another suite is running in {folder}. Wait for it, or give -o another folder."
            ) from None
        except OSError:
            pass  # A file system without locks. Two suites then repeat work, and lose none.
        store.require_appendable(folder / store.RESULTS)
        require_replaceable(folder / REPORT)
        yield


def whole_runs(folder: Path, warn: Callable[[str], None]) -> list[Run]:
    """In the order of the file. A run that a kill cut short is left out."""
    path = folder / store.RESULTS
    runs: dict[tuple[str, str], Run] = defaultdict(list)
    for record in store.read([path], warn) if path.exists() else ():
        runs[record.task, record.run].append(record)
    return [run for run in runs.values() if len(run) == run[0].run_size]


def finished(
    tasks: Sequence[Task], machines: Sequence[Machine], runs: Iterable[Run]
) -> dict[str, Result]:
    """By label, the last stored run of each task that has one on any of these machines.

    One that a model's provider cut short is not finished. Nor is one that a later run has
    replaced, since `report` and `compare` would go by the later.
    """
    by_key = {task.key(machine): task for task in tasks for machine in machines}
    last = {
        task.label: Result(task, run) for run in _last(runs) if (task := by_key.get(run[0].task))
    }
    return {label: result for label, result in last.items() if not result.entrant.unanswered}


def current(runs: Iterable[Run]) -> list[Measurement]:
    return [record for run in _last(runs) for record in run]


def replaces(run: Run, runs: Iterable[Run]) -> bool:
    """Whether it takes the place of a run with other sources or options."""
    earlier = [other for other in runs if _place(other) == _place(run)]
    return bool(earlier) and earlier[-1][0].task != run[0].task


def _last(runs: Iterable[Run]) -> list[Run]:
    return list({_place(run): run for run in runs}.values())


def _place(run: Run) -> tuple[object, ...]:
    """The page shows one run of each problem on each device, in each mode."""
    first = run[0]
    name = first.task.rpartition("@")[0] or first.run
    entrants = frozenset(m.contender for m in run if m.contender not in BASELINES)
    return name, store.device_of(first.machine), first.case.modes, entrants


def keep_kernel(folder: Path, result: Result, warn: Callable[[str], None]) -> Path | None:
    """Make the task's generated file that of this result. A file that was edited stays."""
    if not result.task.method.generate:
        return None
    writer = result.task.writer
    kernels = Path(MODELS, writer.folder.name) if writer else KERNELS
    path = folder / kernels / f"{result.task.name}_triton.py"
    source = result.entrant.source if result.entrant.checked == "correct" else None
    try:
        if source is None:
            stale = path.is_file() and not result.entrant.unanswered
            if stale and provenance(path) in ("ours", "adopted"):
                path.unlink()  # It is of a problem that has since changed.
            return None
        if not path.is_file() or path.read_bytes() != source.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, source)
    except (InputError, OSError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not as tritonize wrote it"
        warn(f"{path} was left alone: {why}. The generated source is in {REPORT}.")
        return None
    return path
