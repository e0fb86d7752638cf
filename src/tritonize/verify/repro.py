"""Write a short script that shows a failure."""

import os
import textwrap
from typing import Any

from tritonize.problem.load import Problem
from tritonize.problem.spec import CandidateSpec
from tritonize.problem.synthetic import UnwritableError, expression
from tritonize.records.verdict import Failure
from tritonize.verify.trees import leaves, rebuilt
from tritonize.verify.trial import GIVEN, Candidate, Options, Recipe, Trial

_HOW = (
    "seed",
    "order",
    "config",
    "later",
    "gradients",
    "draws",
    "as_built",
    "frozen",
    "other_mode",
)
_OPTIONS = ("strict", "own", "rtol", "atol")


def repro_script(
    problem: Problem,
    candidate: Candidate,
    recipe: Recipe,
    failure: Failure,
    options: Options,
    gpu: bool,
) -> str:
    """The inputs in plain PyTorch, then one call that runs both sides as the checker did."""
    if recipe.earlier:
        return ""  # `replay` builds a new module, and calls it on one input.
    trial, spec = recipe.trial, problem.spec
    lines = textwrap.wrap(failure.detail, 98, initial_indent="# ", subsequent_indent="# ")
    if not spec.path or not isinstance(candidate, CandidateSpec):
        lines.append("# Define or import your `reference` and `candidate` first.")
    lines += ["import torch", "", "from tritonize.verify.replay import replay", ""]
    if trial.values in GIVEN:
        args = expression(trial.values) if spec.path else "example_inputs"
    else:
        fill = recipe.fill.splitlines()
        if recipe.large and fill:
            fill = ['with torch.device("cuda"):', *(f"    {line}" for line in fill)]
        elif gpu:
            fill += [f"{x} = {x}.cuda()" for x in dict.fromkeys(recipe.names.values())]
        lines += [f"torch.manual_seed({trial.seed})", *fill, *recipe.views.splitlines()]
        args = _arguments(problem, recipe)

    keywords = {
        "device": gpu and "cuda",
        "init_args": recipe.init_args,
        "inputs": spec.inputs,
        "settings": {name: value for name, value in vars(spec.settings).items() if value},
        "options": _unusual(options, Options(), _OPTIONS),
    }
    keywords = {name: value for name, value in keywords.items() if value}
    keywords |= _unusual(trial, Trial(()), _HOW + ("layout",) * trial.gradients)
    items = [
        _located(spec.path, spec.name) if spec.path else "reference",
        _located(candidate.path, candidate.name)
        if isinstance(candidate, CandidateSpec)
        else "candidate",
        args,
        *(f"{name}={_written(value)}" for name, value in keywords.items()),
    ]
    return "\n".join([*lines, "replay(", *(f"    {item}," for item in items), ")", ""])


def _unusual(record: object, usual: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(record)[name] for name in names if vars(record)[name] != vars(usual)[name]}


def _located(path: os.PathLike[str], name: str | None) -> str:
    return expression(f"{path}:{name}" if name else str(path))


class _Source(str):
    """Text that `repr` leaves without quotes, inside whatever holds it."""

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
