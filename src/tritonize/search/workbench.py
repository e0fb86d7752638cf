"""The steps that run in a worker, since they import the user's code."""

from pathlib import Path

import torch

from tritonize.compiler.generate import generate
from tritonize.problem.files import import_file
from tritonize.problem.live import adopt
from tritonize.problem.load import Problem, load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.optimization import TunedKernel
from tritonize.search.tuning import tune


def compile_problem(spec: ProblemSpec) -> tuple[Generated, bool]:
    """The file, and whether there is a GPU to run it on."""
    return generate(load_problem(spec)), torch.cuda.is_available()


def tune_file(spec: ProblemSpec, path: Path, generated: Generated) -> list[TunedKernel]:
    """Nothing is tuned if the example does not fit this GPU's memory."""
    try:
        return _tune(load_problem(spec), path, generated)
    except torch.OutOfMemoryError:
        return []
    finally:
        torch.cuda.empty_cache()


def _tune(problem: Problem, path: Path, generated: Generated) -> list[TunedKernel]:
    module = import_file(path)
    function = getattr(module, generated.name)
    if isinstance(reference := problem.reference("cuda"), torch.nn.Module):
        function = adopt(function, reference)
    inputs = problem.inputs("cuda", 0)
    with problem.running("cuda"), torch.no_grad():
        return tune(module, generated.runtime_names, lambda: function(*inputs))
