"""What runs in a task's own process: the calls of `optimize` and `bench`."""

from collections.abc import Iterable, Mapping

from tritonize.measure import WORKER_ENV
from tritonize.measure.bench import bench
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.measurement import Machine, Measurement
from tritonize.records.timing import TRITON
from tritonize.search.optimize import optimize
from tritonize.suite.isolation import Hooks, without_folder
from tritonize.suite.task import CANDIDATE, Result, Task, short_of_memory
from tritonize.worker import Worker


def generated(hooks: Hooks, task: Task, env: Mapping[str, str]) -> Result:
    outcome = optimize(
        spec_of(hooks, task),
        seed=task.method.seed,
        target=task.method.target,
        progress=hooks.progress,
        alone=hooks.alone,
        env=env,
        options=task.method.bench_options(),
        port=task.method.port,
    )
    record, run = outcome.record, outcome.measurements
    if record.verdict == "correct" and not record.kernels and not record.rivals:
        run = [_without_kernel(m) if m.contender == TRITON else m for m in run]
    making = {"route": record.route, "seconds": hooks.spent()}
    run = [m.model_copy(update=making) if m.contender == TRITON else m for m in run]
    # The tuner and the checker pass over what does not fit, which must not depend on neighbours.
    untuned = record.timed and bool(record.kernels) and not record.tuned
    return result_of(hooks, task, run, untuned or short_of_memory(record.method.notes))


def measured(hooks: Hooks, task: Task, env: Mapping[str, str]) -> Result:
    """The baselines, and the task's candidate if it has one."""
    entrants = {}
    if task.candidate:
        entrants[CANDIDATE] = CandidateSpec(task.candidate.on_disk(hooks.folder / "candidate"))
    run = bench(
        spec_of(hooks, task),
        entrants,
        task.method.bench_options(),
        progress=hooks.progress,
        alone=hooks.alone,
        env=env,
    )
    return result_of(hooks, task, run, False)


def described(hooks: Hooks, device: str, env: Mapping[str, str]) -> Machine:
    """The machine in the words of the other records, for a run that left none."""
    with Worker({**WORKER_ENV, **env}) as worker:
        return worker.call("tritonize.measure.describe:machine", device)


def spec_of(hooks: Hooks, task: Task) -> ProblemSpec:
    path = task.reference.on_disk(hooks.folder / "problem")
    return ProblemSpec(path, task.function, settings=task.method.settings)


def _without_kernel(record: Measurement) -> Measurement:
    """PyTorch agreeing with itself is not correct Triton, and its time is not Triton's."""
    kept = ("run", "run_size", "date", "case", "machine", "precision", "seed", "torch_ops")
    ops = f": {', '.join(record.torch_ops)}" if record.torch_ops else ""
    return Measurement(
        **{name: getattr(record, name) for name in kept},
        contender=TRITON,
        checked="unchecked",
        gap=f"Nothing became a kernel. All was left to PyTorch{ops}.",
    )


def result_of(hooks: Hooks, task: Task, run: Iterable[Measurement], crowded: bool) -> Result:
    run = [m.model_copy(update={"gap": m.gap and without_folder(m.gap, hooks.folder)}) for m in run]
    said = [text for m in run for text in (m.gap or "", *m.notes)]
    return Result(task, run, crowded or short_of_memory(said))
