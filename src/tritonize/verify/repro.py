"""Write a short script that shows a failure."""

import os
import textwrap
from typing import Any

from tritonize.problem.load import Problem
from tritonize.problem.spec import CandidateSpec
from tritonize.problem.synthetic import UnwritableError, expression
from tritonize.records.verdict import Failure
from tritonize.verify.trees import leaves, rebuilt
from tritonize.verify.trial import Candidate, Recipe

_DEFAULTS = {"order": "forward", "config": 0, "later": False, "gradients": False, "draws": 1}


def repro_script(
    problem: Problem, candidate: Candidate, recipe: Recipe, failure: Failure, gpu: bool
) -> str:
    """The inputs in plain PyTorch, then one call that runs both sides as the checker did."""
    trial, spec = recipe.trial, problem.spec
    device = "cuda" if gpu else "cpu"
    lines = textwrap.wrap(failure.detail, 98, initial_indent="# ", subsequent_indent="# ")
    lines += ["import torch", "", "from tritonize.testing import replay", ""]
    if trial.values in ("example", "make_inputs"):
        args = repr(trial.values).replace("'", '"')
    else:
        lines.append(f"torch.manual_seed({trial.seed})")
        lines += ['torch.set_default_device("cuda")'] * recipe.large
        lines += recipe.fill.splitlines()
        lines += [f"{x} = {x}.cuda()" for x in dict.fromkeys(recipe.names.values()) if gpu]
        lines += recipe.views.splitlines()
        args = _arguments(problem, recipe)

    reference = _located(spec.path, spec.name) if spec.path else "reference"
    other = (
        _located(candidate.path, candidate.name)
        if isinstance(candidate, CandidateSpec)
        else "candidate"
    )
    keywords = {"seed": trial.seed, "device": device, "init_args": recipe.init_args}
    keywords |= {
        k: getattr(trial, k) for k, usual in _DEFAULTS.items() if getattr(trial, k) != usual
    }
    keywords |= {k: v for k, v in vars(spec.settings).items() if v} | {
        "inputs": spec.inputs or None
    }
    given = [f"{k}={_written(v)}" for k, v in keywords.items() if v is not None or k == "config"]
    lines += ["replay(", *(f"    {item}," for item in (reference, other, args, *given)), ")"]
    return "\n".join(lines) + "\n"


def _located(path: os.PathLike[str], name: str | None) -> str:
    return expression(f"{path}:{name}" if name else str(path))


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _arguments(problem: Problem, recipe: Recipe) -> str:
    flat = [
        _Source(recipe.names.get(index) or _written(recipe.scalars.get(index, leaf)))
        for index, leaf in enumerate(leaves(problem.example))
    ]
    return repr(list(rebuilt(problem.example, flat)))


def _written(value: Any) -> str:
    try:
        return expression(value)
    except UnwritableError:
        return repr(value)
