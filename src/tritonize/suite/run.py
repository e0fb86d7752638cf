"""A suite from start to end: resume, run what is left, store each result, and sum up."""

import contextlib
import importlib.util
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonize.compat.torch_imports import FOR_COMPILING
from tritonize.errors import InputError
from tritonize.measure import WORKER_ENV
from tritonize.records import store
from tritonize.records.figures import counted
from tritonize.records.measurement import Machine
from tritonize.report.saving import require_replaceable, same_file, save
from tritonize.report.summary import summarize
from tritonize.report.table import write_csv
from tritonize.suite import folder
from tritonize.suite.lanes import local_lanes
from tritonize.suite.local import run_locally
from tritonize.suite.models import giving_up
from tritonize.suite.outcome import Ending, Problem, SuiteOutcome
from tritonize.suite.pauses import can_pause
from tritonize.suite.perform import perform
from tritonize.suite.progress import Progress
from tritonize.suite.task import Result, Task
from tritonize.worker.nursery import nursery

Runner = Callable[[Sequence[Task]], Generator[Result, None, None]]

_SAFE_PREPARATIONS = ("sympy", "tritonize.compat.cache_keys:hash_triton")
_PREPARATIONS = (
    *_SAFE_PREPARATIONS,
    *FOR_COMPILING,
    "tritonize.compat.cache_keys:hash_torch",
    "tritonize.measure.contest",
    "tritonize.search.track",
    "tritonize.search.workbench",
    "tritonize.suite.footprint",
    "tritonize.verify.judge",
    "tritonize.verify.runner",
)
"""What the workers of every problem would otherwise do at their start."""
_REPLACED = f"{{}} replaces a run with other sources or options, which stays in {store.RESULTS}."


@dataclass(frozen=True)
class Plan:
    """How to run. None of this changes what a result means."""

    output: Path
    timeout: float = 600.0
    budget: float = math.inf
    jobs: int | None = None
    ray: str | None = None
    retry_failed: bool = False
    csv: Path | None = None

    def __post_init__(self) -> None:
        if not (self.timeout > 0 and self.budget >= 0):
            raise InputError(
                "--problem-timeout takes seconds above 0, and --budget seconds from 0."
            )
        if self.ray is not None and self.jobs:
            raise InputError("--jobs is for this machine. On Ray, each GPU runs one task.")
        if self.ray is not None and not importlib.util.find_spec("ray"):
            raise InputError("--ray needs Ray. Install it: pip install 'tritonize[ray]'.")


def run_suite(tasks: Sequence[Task], plan: Plan, progress: Progress) -> SuiteOutcome:
    """Ctrl-C ends the tasks in flight, and still gives the outcome of the others."""
    start = time.monotonic()
    with folder.claimed(plan.output):
        if plan.csv:
            if same_file(plan.csv, plan.output / folder.REPORT):
                raise InputError(f"{plan.csv} is the suite's page. Give --csv another file.")
            require_replaceable(plan.csv)
        runs = folder.whole_runs(plan.output, lambda text: progress.note(f"Warning: {text}"))
        device = tasks[0].method.device
        with _pool(plan, device, start + plan.budget, progress) as (machines, seats, run):
            results = folder.finished(tasks, machines, runs)
            if plan.retry_failed:
                results = {name: one for name, one in results.items() if not one.failure}
            resumed = len(results)
            files = {
                name: folder.keep_kernel(plan.output, result, progress.note)
                for name, result in results.items()
            }
            todo = [task for task in tasks if task.label not in results]
            progress.note(_opening(tasks, resumed, machines, seats))
            ending: Ending = "finished"
            try:
                with progress.counting(resumed, len(tasks)), contextlib.closing(run(todo)) as new:
                    for result in new:
                        store.append(plan.output / store.RESULTS, result.run)
                        name = result.task.label
                        results[name] = result
                        files[name] = folder.keep_kernel(plan.output, result, progress.note)
                        progress.finished(result)
                        if folder.replaces(result.run, runs):
                            progress.note(_REPLACED.format(name))
                        runs.append(result.run)
            except KeyboardInterrupt:
                ending = "interrupted"
        left = [task.label for task in tasks if task.label not in results]
        if left and ending == "finished":
            ending = "budget" if time.monotonic() >= start + plan.budget else "no-nodes"
        done = [results[task.label] for task in tasks if task.label in results]
        own = [result.run for result in done]
        _draw(plan, [*own, *runs])  # This command's come first on the page.
    return SuiteOutcome(
        **dict(summarize([record for run in own for record in run])),
        problems=[Problem.of(result, files.get(result.task.label)) for result in done],
        resumed=resumed,
        left=left,
        ending=ending,
        results=str(plan.output / store.RESULTS),
        report=str(plan.output / folder.REPORT),
        csv=str(plan.csv) if plan.csv else None,
        seconds=time.monotonic() - start,
    )


@contextlib.contextmanager
def _pool(
    plan: Plan, device: str, deadline: float, progress: Progress
) -> Iterator[tuple[list[Machine], int, Runner]]:
    """The machines that may run a task, how many run at once, and the function that runs them."""
    if plan.ray is None:
        lanes, patient = local_lanes(device, plan.jobs), giving_up(perform)

        def run(tasks: Sequence[Task]) -> Generator[Result, None, None]:
            ours = _may_pause(tasks)
            many = ours and len(tasks) > 1 and lanes[0].bytes and time.monotonic() < deadline
            with contextlib.ExitStack() as stack:
                # If one of them starts CUDA, forks could not use it.
                tries = (nursery(some, WORKER_ENV) for some in (_PREPARATIONS, _SAFE_PREPARATIONS))
                if many and not any(map(stack.enter_context, tries)):
                    progress.note("Workers cannot be forked here, so each imports PyTorch itself.")
                yield from run_locally(
                    tasks, lanes, patient, progress, plan.timeout, deadline, ours
                )

        yield [lane.machine for lane in lanes], sum(lane.jobs for lane in lanes), run
        return
    from tritonize.suite.cluster import connected, run_on_cluster  # It imports Ray.

    with connected(plan.ray, device) as cluster:
        yield (
            cluster.machines,
            cluster.seats,
            lambda tasks: run_on_cluster(tasks, cluster, perform, progress, plan.timeout, deadline),
        )


def _may_pause(tasks: Sequence[Task]) -> bool:
    """Only our own files are known not to mind: others may hold a lock or watch a clock."""
    return can_pause() and all(task.method.generate and not task.writer for task in tasks)


def _opening(tasks: Sequence[Task], resumed: int, machines: Sequence[Machine], seats: int) -> str:
    problems = counted(sum(not task.writer for task in tasks), "problem")
    if models := {task.contender for task in tasks if task.writer}:
        problems += f" for {counted(len(models), 'model')} and our generators: {len(tasks):,} runs"
    problems += f", of which {resumed:,} stored" * bool(resumed)
    if all(machine.kind == "none" for machine in machines):
        return f"{problems}; {seats} at a time. There is no GPU, so nothing will be timed."
    names = Counter(machine.device or "no GPU" for machine in machines)
    devices = ", ".join(f"{n} x {name}" if n > 1 else name for name, n in names.items())
    return f"{problems}; {seats} at a time, on {devices}."


def _draw(plan: Plan, runs: Sequence[folder.Run]) -> None:
    from tritonize.report.page import render_page  # matplotlib is slow to import.

    records = folder.current(runs)
    store.append(plan.output / store.RESULTS, [])  # It exists even if nothing finished.
    save(plan.output / folder.REPORT, render_page(records))
    if plan.csv:
        write_csv(plan.csv, records)
