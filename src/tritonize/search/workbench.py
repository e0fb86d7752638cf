"""The steps that run in a worker, since they import the user's code."""

from collections.abc import Sequence
from pathlib import Path

import torch

from tritonize.compiler.generate import generate_rivals
from tritonize.port import jobs
from tritonize.problem.load import load_problem
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.porting import Porting
from tritonize.runtime.launcher import gpu_names
from tritonize.targets import Target


def compile_problem(spec: ProblemSpec) -> tuple[list[Generated], bool]:
    """A file for each route, and whether there is a GPU to run them on."""
    return generate_rivals(load_problem(spec)), torch.cuda.is_available()


def store_meta_module(spec: ProblemSpec, path: Path) -> None:
    path.write_bytes(dumps(load_problem(spec).reference("meta")))


def port_here(spec: ProblemSpec, targets: Sequence[Target], search: bool) -> Porting:
    torch.set_num_threads(1)  # A forked copy would wait for OpenMP threads that it does not have.
    jobs.warm_up()
    return jobs.port_file([spec], targets, search, fork=True)


def architecture() -> str:
    return gpu_names(torch.device("cuda"))[1]
