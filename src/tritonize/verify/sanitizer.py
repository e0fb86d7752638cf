"""Run trials under NVIDIA's compute-sanitizer, which sees the stray reads that fences cannot."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tritonize.environment.commands import find_tool
from tritonize.errors import InputError
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import ProblemSpec
from tritonize.records.verdict import Failure
from tritonize.verify.trial import Candidate, Recipe

_TRIAL = "tritonize trial: "
_DONE = "tritonize: all trials ran"
_REPORT = re.compile(
    r"^=+ ((?:Invalid|Uninitialized|Misaligned) .*(?:\n=+ +(?:at|by|Address|Access|and) .*)*)", re.M
)


def find_sanitizer() -> str:
    if tool := find_tool("compute-sanitizer"):
        return tool
    raise InputError(
        "compute-sanitizer is not on the PATH or under CUDA_HOME. Install the CUDA toolkit "
        "(or conda-forge's cuda-sanitizer-api), or leave out --sanitize."
    )


def sanitize(
    tool: str, spec: ProblemSpec, candidate: Candidate, recipes: Sequence[Recipe], device: str
) -> Failure | None:
    """Call this in a worker, whose end is also the end of the processes that it starts."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.pickle")
        job.write_bytes(dumps((spec, candidate, list(recipes), device)))
        options = ["--tool", "memcheck", "--print-limit", "1", "--report-api-errors", "no"]
        # Cached blocks are larger than their tensors, and would hide a small overrun.
        env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.run(
            [tool, *options, "--padding", "256", sys.executable, "-u", "-m", __name__, str(job)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | env,
        ).stdout
    if report := _REPORT.search(output):
        what = " ".join(line.lstrip("= ") for line in report[1].splitlines())
        trials = re.findall(f"{_TRIAL}(.*)", output[: report.start()]) or [""]
        return Failure(check="sanitizer", detail=f"compute-sanitizer: {what}.", trial=trials[-1])
    if _DONE not in output or "ERROR SUMMARY: 0 errors" not in output:
        last = " ".join(output.strip().splitlines()[-3:])
        return Failure(check="untested", detail=f"compute-sanitizer gave no result: {last}")
    return None


def _main(job: str) -> None:
    import torch

    from tritonize.compat.triton_autotune import configured
    from tritonize.problem.load import load_problem
    from tritonize.verify import calls
    from tritonize.verify.candidates import Loaded

    spec, candidate, recipes, device = pickle.loads(Path(job).read_bytes())
    problem = load_problem(spec)
    loaded = Loaded(candidate, problem)
    for recipe in recipes:
        print(f"{_TRIAL}{recipe.description}")
        with configured(recipe.trial.config), problem.running(device):
            call = loaded.instead_of(calls.build(problem, recipe, device), recipe, device)
            call, wanted = calls.differentiable(call, recipe.trial)
            result = call.function(*call.args)
            if wanted:
                calls.backward(result, wanted, recipe, problem.settings.backward)
            torch.cuda.synchronize()
    print(_DONE)


if __name__ == "__main__":
    _main(sys.argv[1])
