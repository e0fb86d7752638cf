"""Where the reference is random: hold a backward pass against its own forward pass.

With the seed fixed, the forward pass is a plain function, and a step in an input must change the
result by what the gradient says. A mask that is drawn again in backward fails this.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tritonize.problem.gradients import cotangents_for, gradients_of, results_in
from tritonize.problem.load import Problem
from tritonize.verify import calls
from tritonize.verify.calls import Call
from tritonize.verify.trial import Trial

_STEPS = (2.0**-3, 2.0**-4, 2.0**-6, 2.0**-9)
"""As shares of an input's size. Long ones meet curvature, and short ones rounding."""
_CLEAR, ALLOWED = 0.01, 0.04
"""The relative error within which the reference must stay twice, and the candidate once."""
_MOST_INPUTS = 8


def decidable(problem: Problem, call: Call, trial: Trial, device: str) -> dict[str, bool]:
    """For each input with a gradient, whether the reference itself clearly passes."""
    names = list(calls.differentiable(call, trial)[1])
    found = errors(problem, call, trial, device, names[:_MOST_INPUTS]) or {}
    return {name: sum(x <= _CLEAR for x in found.get(name, ())) > 1 for name in names}


def errors(
    problem: Problem, call: Call, trial: Trial, device: str, names: Iterable[str]
) -> dict[str, list[float]] | None:
    """The error of each step in each input. None if the seed does not fix the result."""

    def forward(other: Call) -> Any:
        torch.manual_seed(trial.seed)
        with problem.running(device):
            return other.function(*other.args)

    first, wanted = calls.differentiable(call.copy(device), trial)
    result = forward(first)
    cotangents = cotangents_for(result, trial.seed)
    with problem.running(device):
        found = gradients_of(results_in(result), list(wanted.values()), cotangents)
    gradients = dict(zip(wanted, found, strict=True))

    def loss(name: str = "", values: torch.Tensor | None = None) -> float:
        other = calls.differentiable(call.copy(device), trial)[0]
        if values is not None:
            other.inputs()[name].detach().copy_(values)
        pairs = zip(results_in(forward(other)), cotangents, strict=True)
        return sum(_dot(x, weights) for x, weights in pairs if weights is not None)

    def error(name: str, step: float) -> float:
        x, gradient = wanted[name].detach(), gradients[name]
        gradient = torch.zeros_like(x) if gradient is None else gradient
        # Along the gradient all terms add up. Where it is zero, any direction must do nothing.
        chance = torch.Generator(x.device).manual_seed(trial.seed)
        anyhow = torch.empty_like(x).normal_(generator=chance)
        move = torch.where(gradient != 0, gradient, anyhow).sgn() * x.abs().mean() * step
        above, below = x + move, x - move
        predicted = _dot(gradient, above) - _dot(gradient, below)
        measured = loss(name, above) - loss(name, below)
        return abs(measured - predicted) / max(abs(measured), abs(predicted), 1e-300)

    once, again = loss(), loss()
    if not abs(once - again) <= 1e-4 * abs(once):
        return None
    return {name: [error(name, step) for step in _STEPS] for name in names}


def _dot(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((calls.dense(one).double() * calls.dense(other).double()).sum())
