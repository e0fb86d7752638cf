"""Turn a task into a run of records, whatever goes wrong with it."""

import contextlib
import uuid
from dataclasses import replace
from datetime import UTC, datetime

from tritonize.errors import TritonizeError
from tritonize.records.measurement import Case, Machine, Measurement
from tritonize.suite.isolation import Watch, isolated
from tritonize.suite.lanes import Lane
from tritonize.suite.task import Result, Task, short_of_memory
from tritonize.worker.process import START_SECONDS

_ATTEMPTS = "tritonize.suite.attempts"
_described: dict[str, Machine] = {}


def perform(task: Task, lane: Lane, watch: Watch) -> Result:
    """Raises only `Stopped`."""
    if task.writer:
        try:
            patient = replace(watch, timeout=task.writer.seconds(watch.timeout))
            result = isolated("tritonize.suite.asking:written", (task, lane.env), patient)
        except TritonizeError as error:
            return not_run(task, lane, watch, str(error))
        return _labelled(task, lane.machine, result.run, result.crowded)
    stem = task.name.rpartition("/")[2]
    cause = f"There is no candidate: found neither {stem}_triton.py nor {stem}.py."
    if task.method.generate or task.candidate:
        function = "generated" if task.method.generate else "measured"
        try:
            result = isolated(f"{_ATTEMPTS}:{function}", (task, lane.env), watch)
            return _labelled(task, lane.machine, result.run, result.crowded)
        except TritonizeError as error:
            cause = str(error)
    try:
        alone = replace(task, candidate=None)
        baselines = isolated(f"{_ATTEMPTS}:measured", (alone, lane.env), watch)
    except TritonizeError as error:
        if not (task.method.generate or task.candidate):
            cause = str(error)  # No candidate would have helped.
        result = failed(task, _machine(lane, task.method.device, watch), cause, lane.machine)
        return replace(result, crowded=short_of_memory([cause, str(error)]))
    shared = ("run", "run_size", "date", "case", "machine", "precision", "seed")
    failure = Measurement(
        **{name: getattr(baselines.run[0], name) for name in shared},
        contender=task.method.contender,
        checked="unchecked",
        gap=cause,
    )
    crowded = baselines.crowded or short_of_memory([cause])
    return _labelled(task, lane.machine, [*baselines.run, failure], crowded)


def not_run(task: Task, lane: Lane, watch: Watch, cause: str) -> Result:
    """For a model's task. Its baselines are in the run of our own generators."""
    result = failed(task, _machine(lane, task.method.device, watch), cause, lane.machine)
    return replace(result, crowded=short_of_memory([cause]))


def failed(task: Task, machine: Machine, cause: str, keyed_to: Machine) -> Result:
    """A run of one record, for a task of which not even the baselines could be had."""
    settings = task.method.settings
    record = Measurement(
        run=uuid.uuid4().hex,
        run_size=1,
        date=datetime.now(UTC).isoformat(timespec="milliseconds"),
        task=task.key(keyed_to),
        # With its inputs unknown, only its own name keeps it apart from its other sizes.
        case=Case(
            problem=task.name,
            tf32=settings.tf32,
            autocast=settings.autocast,
            eval=settings.eval,
            backward=settings.backward,
        ),
        machine=machine,
        seed=task.method.seed,
        contender=task.contender,
        checked="unchecked",
        gap=cause,
        llm=task.writer.effort(unanswered=cause) if task.writer else None,
    )
    return Result(task, [record])


def _labelled(task: Task, machine: Machine, run: list[Measurement], crowded: bool) -> Result:
    labels = {"task": task.key(machine), "run_size": len(run)}
    case = run[0].case.model_copy(update={"problem": task.problem})
    return Result(task, [m.model_copy(update={**labels, "case": case}) for m in run], crowded)


def _machine(lane: Lane, device: str, watch: Watch) -> Machine:
    """A failure must name its device as the other records do, or it would be counted apart."""
    key = repr(lane.machine)
    if key not in _described:
        with contextlib.suppress(TritonizeError):
            patient = replace(watch, timeout=START_SECONDS)
            _described[key] = isolated(f"{_ATTEMPTS}:described", (device, lane.env), patient)
    return _described.get(key, lane.machine)
