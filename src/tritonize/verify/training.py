"""Under `--backward`: gradients are required, and in both modes of a module."""

import time
from dataclasses import replace

from tritonize.records.verdict import Check, Failure
from tritonize.verify.attempts import Outcome
from tritonize.verify.proceedings import SECONDS, Proceedings
from tritonize.verify.trial import (
    Recipe,
    Ruling,
    Trial,
)


def examine_training(check: Proceedings, first: Trial, budget: float) -> None:
    _required(check, first, budget, check.plan.random, thorough=True)
    if not check.plan.mode:
        return
    other = replace(first, other_mode=True, draws=1)
    if (recipe := check.judge.call("recipe", other)) is None:
        check.note(f"The reference runs only in {check.plan.mode} mode.")
        return
    _must_pass(check, check.attempts.one(recipe, 3 * budget), "the module's other mode")
    if check.plan.other_random:
        check.run(check.judge.call("recipes", other)[:4], budget)
    _required(check, other, budget, check.plan.other_random, check.plan.mode_matters)
    check.method.both_modes = True


def _required(
    check: Proceedings, first: Trial, budget: float, random: bool, thorough: bool
) -> None:
    first = replace(first, draws=1)
    if (recipe := check.judge.call("recipe", replace(first, gradients=True))) is None:
        detail = "The reference has no gradients on any input that the candidate takes."
        check.conclude(Failure(check="untested", detail=detail))
    if random:
        return _consistent(check, recipe)
    _must_pass(check, check.attempts.one(recipe, 5 * budget), "the backward pass")
    check.method.gradients = True
    if thorough:
        recipes = check.judge.call("recipes", first, True)
        check.precompile(recipes)
        check.deadline = time.monotonic() + SECONDS
        check.run(recipes, 2 * budget)


def _consistent(check: Proceedings, recipe: Recipe) -> None:
    decidable = check.judge.call("decidable", recipe)
    names = [name for name, clear in decidable.items() if clear]
    run = check.on_runner("inconsistency", recipe, names, patience=3)
    if run.failure:
        run.failure.trial = recipe.description
        check.conclude(run.failure)
    if run.raised:
        _must_pass(check, Outcome(recipe, run, Ruling(compared=False)), "the backward pass")
    names = [] if run.skipped else names
    if names:
        check.method.gradients = True
        check.note(
            "Where the reference is random, gradients were only held against the candidate's "
            "own forward pass, under one seed."
        )
    if rest := [name for name in decidable if name not in names]:
        why = run.skipped or "finite differences cannot decide them"
        check.note(
            f"Where the reference is random, the gradients of {', '.join(rest)} were not "
            f"checked: {why}."
        )


def _must_pass(check: Proceedings, outcome: Outcome, what: str) -> None:
    """On an input that the candidate has taken, an exception is no mere limit."""
    if raised := outcome.run.raised:
        if raised.kind == "unsupported":
            detail = f"Triton's interpreter cannot run {what}, so it needs a GPU."
            check.conclude(Failure(check="no-gpu", detail=f"{detail} {raised.detail}"))
        kind: Check = "gradient" if outcome.recipe.trial.gradients else raised.kind
        detail = f"The candidate raises in {what}. {raised.detail}"
        check.conclude(Failure(check=kind, detail=detail), outcome)
    check.record(outcome)
    if not outcome.passed:
        check.conclude(Failure(check="untested", detail=f"No trial of {what} could be run."))
