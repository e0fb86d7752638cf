"""Make a failing trial as plain and as small as it can be. What has to stay points at the cause."""

import time
from dataclasses import replace
from typing import Any

from tritonize.records.verdict import Failure
from tritonize.verify.attempts import Attempts, Outcome
from tritonize.verify.trial import FEW_DRAWS, NAN, Plan, Trial, smaller

_SECONDS = 8.0
_LEAST_BUDGET = 2000

_NEEDS_VALUES = {
    "negative": "It shows on negative values: a masked load's `other`, or the way of rounding.",
    "uniform": "It shows on values of one sign, whose sum grows large.",
    "tiny": "It shows on small values, where an epsilon matters.",
    "large": "It shows on large values: an overflow, or a formula that holds only near 0.",
    "offset": "It shows on a mean far from 0: overflow, or cancellation as in E[x^2] - E[x]^2.",
    "sunken": "It shows on values far below 0: a maximum starts at 0, or is padded with 0.",
    "ties": "It shows on ties and exact zeros: a comparison has the wrong strictness.",
    "edges": "It shows at the reference's own constants: a comparison or a bound differs.",
    "halves": "It shows on halves, which PyTorch rounds to even: use libdevice.nearbyint.",
    "wide": "It shows on large integers: they pass through int32 or a float.",
    "ignored": "It shows when a target is ignore_index, whose row must count for nothing.",
    "sparse": "It shows on exact zeros.",
    "zeros": "It shows on exact zeros.",
    "spike": "It shows when the last element dominates: it is dropped, or nothing is rescaled.",
    "masked": "It shows when a whole block is -inf: a running maximum gives inf - inf.",
    "infinite": "It shows on infinities.",
}


def shrunk(outcome: Outcome, attempts: Attempts, plan: Plan) -> tuple[Outcome, Failure]:
    """The smallest failing outcome that was found in time, and its failure with the cause."""
    deadline = time.monotonic() + _SECONDS
    budget = max(2 * outcome.run.work, _LEAST_BUDGET)
    needed: set[str] = set()
    alive = True

    def fails_with(**changes: Any) -> bool:
        nonlocal outcome, alive
        trial = replace(outcome.recipe.trial, **changes)
        if trial == outcome.recipe.trial or not alive or time.monotonic() > deadline:
            return False
        recipe = attempts.judge.call("recipe", trial)
        if recipe is None:
            return False
        other = attempts.one(recipe, budget, counts=False)
        alive = not other.run.fatal
        if other.failure and alive:
            outcome = other
        elif other.passed:
            needed.update(changes.keys() - {"only"})
        return outcome is other

    found = outcome
    plain = Trial((), plan.values)
    for field in ("later", "after", "order", "config", "other_scalars", "frozen"):
        if field == "other_scalars" and outcome.recipe.trial.setting:
            fails_with(other_scalars=False, setting=None)
        elif field != "config" or outcome.run.configs > 1:
            fails_with(**{field: getattr(plain, field)})
    if plan.random:
        fails_with(draws=FEW_DRAWS)
    if outcome.recipe.trial.layout.startswith("expanded"):  # It may be the ties that matter.
        fails_with(layout="example", only=None, values="ties")
        needed -= {"layout", "values"}
    if outcome.recipe.trial.layout != "example":
        fails_with(layout="example", only=None)
    if outcome.recipe.trial.values != plan.values:
        fails_with(values=plan.values)

    sizes, edges = outcome.recipe.trial.sizes, []
    for axis in sorted(range(len(sizes)), key=lambda axis: sizes[axis]):
        sizes, passes = outcome.recipe.trial.sizes, 0
        for size in smaller(sizes[axis]):
            needed.discard("sizes")
            if fails_with(sizes=(*sizes[:axis], size, *sizes[axis + 1 :])):
                break
            passes = size if "sizes" in needed else passes
        if passes > 16:
            edges.append(f"It passes when {plan.names[axis]} is {passes}.")

    failure = _with_cause(outcome, needed)
    if not failure.pattern and found.failure and found.failure.pattern:
        edges.insert(0, f"On {found.recipe.description}: {found.failure.pattern}")
    failure.pattern = " ".join(filter(None, [failure.pattern, *edges]))
    return outcome, failure


def _with_cause(outcome: Outcome, needed: set[str]) -> Failure:
    assert outcome.failure is not None
    failure, trial = outcome.failure.model_copy(), outcome.recipe.trial
    if "later" in needed and failure.check != "aliasing":
        failure.check = "repeat"
        failure.cause = "Only a second call is wrong: something is kept from the first."
    elif "after" in needed and outcome.recipe.earlier:
        failure.check = "repeat"
        failure.cause = (
            "The module keeps something from an earlier call on other sizes: "
            f"{outcome.recipe.earlier.description}."
        )
    elif "order" in needed:
        failure.check = "repeat"
        how = "at once" if trial.order == "concurrent" else "in another order"
        failure.cause = f"A race: it is right only while programs do not run {how}."
    elif "config" in needed and trial.config is None:
        failure.check = "repeat"
        failure.cause = (
            "Only the call that autotunes is wrong: each configuration writes to the same "
            "tensors. Name them in reset_to_zero or restore_value."
        )
    elif "config" in needed:
        failure.check = "repeat"
        failure.cause = (
            f"Only some autotune configurations are wrong, such as {outcome.run.chosen}."
        )
    elif "frozen" in needed:
        failure.cause = "It shows when another input needs no gradient: see needs_input_grad."
    elif "layout" in needed:
        failure.cause = (
            f"It is right on the example's layout, but not on a view that is {trial.layout}: "
            "it ignores a stride, or the address's alignment."
        )
    elif "other_scalars" in needed:
        failure.cause = "It is right for the example's scalar arguments: one of them is ignored."
    elif "values" in needed and trial.values in NAN and "NaN is dropped" not in failure.cause:
        failure.cause = (
            "It shows on NaN: every comparison with it is false, and PyTorch's max and argmax "
            "take it for the largest value."
        )
    elif "values" in needed and trial.values == "masked" and " is nan " not in failure.detail:
        failure.cause = _NEEDS_VALUES["infinite"]
    elif "values" in needed and trial.values in _NEEDS_VALUES and failure.check != "statistics":
        failure.cause = _NEEDS_VALUES[trial.values]
    return failure
