"""The steps that run in a worker, since they import the user's code."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from tritonize.compiler.generate import generate
from tritonize.launches.record import record_launches
from tritonize.port import jobs
from tritonize.problem.files import import_file
from tritonize.problem.live import adopt
from tritonize.problem.load import Problem, load_problem
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.optimization import TunedKernel
from tritonize.records.porting import Porting
from tritonize.runtime.launcher import gpu_names
from tritonize.search.tuning import Trial, compiled_trials, fastest
from tritonize.targets import Target

_trials: list[Trial] = []


def compile_problem(spec: ProblemSpec) -> tuple[Generated, bool]:
    """The file, and whether there is a GPU to run it on."""
    return generate(load_problem(spec)), torch.cuda.is_available()


def store_meta_module(spec: ProblemSpec, path: Path) -> None:
    path.write_bytes(dumps(load_problem(spec).reference("meta")))


def port_here(spec: ProblemSpec, targets: Sequence[Target], search: bool) -> Porting:
    torch.set_num_threads(1)  # A forked copy would wait for OpenMP threads that it does not have.
    jobs.warm_up()
    return jobs.port_file([spec], targets, search, fork=True)


def architecture() -> str:
    return gpu_names(torch.device("cuda"))[1]


def prepare_tuning(spec: ProblemSpec, path: Path, generated: Generated) -> None:
    """Compile every configuration. Nothing is tuned if the example does not fit the GPU."""
    _trials.clear()
    with contextlib.suppress(torch.OutOfMemoryError):
        _trials.extend(_prepare(load_problem(spec), path, generated))
    torch.cuda.empty_cache()


def finish_tuning() -> list[TunedKernel]:
    try:
        return [fastest(trial) for trial in _trials]
    except torch.OutOfMemoryError:
        return []
    finally:
        _trials.clear()
        torch.cuda.empty_cache()


def _prepare(problem: Problem, path: Path, generated: Generated) -> list[Trial]:
    if generated.generator == "library":
        # Its kernels are slow to compile, and a real call would wait for each in turn. This one
        # launches nothing, and its tables stay behind in a copy of the file.
        with contextlib.suppress(Exception):
            record_launches(lambda: _trials_on("meta", problem, path, generated))
    return _trials_on("cuda", problem, path, generated)


def _trials_on(device: str, problem: Problem, path: Path, generated: Generated) -> list[Trial]:
    module = import_file(path)
    function = getattr(module, generated.name)
    if isinstance(reference := problem.reference(device), torch.nn.Module):
        function = adopt(function, reference)
    inputs = problem.example if device == "meta" else problem.inputs(device, 0)
    with problem.running(device), torch.no_grad():
        return compiled_trials(module, generated.runtime_names, lambda: function(*inputs))
