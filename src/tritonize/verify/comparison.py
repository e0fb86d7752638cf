"""Set one observation against the oracle: structure, aliasing, mutation, then values."""

from collections.abc import Callable

import torch

from tritonize.records.verdict import Check, Failure
from tritonize.verify import calls
from tritonize.verify.calls import Observation
from tritonize.verify.explain import explained
from tritonize.verify.oracle import EFFORTS, Oracle
from tritonize.verify.tolerance import Evidence, Rule, Score, score

Floors = Callable[[], dict[str, float]]


def mismatch(seen: Observation, oracle: Oracle) -> Failure | None:
    """A difference that shows without looking at the values."""
    expected = oracle.native
    if seen.kinds.keys() != expected.kinds.keys():
        got, wanted = (
            "; ".join(f"{n} is {k}" for n, k in o.kinds.items()) or "nothing"
            for o in (seen, expected)
        )
        return Failure(
            check="structure", detail=f"The candidate's {got}, but the reference's {wanted}."
        )
    for name, kind in expected.kinds.items():
        if seen.kinds[name] != kind:
            return Failure(
                check="structure", detail=f"{name} is {seen.kinds[name]} and should be {kind}."
            )
    for name in seen.values.keys() - expected.values.keys():
        detail = f"The candidate changes {name}, which the reference leaves alone."
        return Failure(check="mutation", detail=detail, cause="A kernel stores into its input.")
    for name, other in sorted(seen.aliases - expected.aliases):
        detail = f"{name} shares memory with {other}, and the reference's does not."
        return Failure(check="aliasing", detail=detail)
    trial = oracle.recipe.trial
    # In other layouts `contiguous` and `reshape` may happen to return a view, which binds nobody.
    if trial.layout == "example" and min(trial.sizes, default=2) > 1:
        for name, other in sorted(expected.aliases - seen.aliases):
            detail = (
                f"The reference's {name} shares memory with {other}, and the candidate's does not."
            )
            return Failure(check="aliasing", detail=detail)
    return None


def settled(
    values: dict[str, torch.Tensor], oracle: Oracle, rule: Rule, floors: Floors
) -> tuple[str, Score]:
    """The worst of these values and its score, with as much evidence as the outcome needs."""
    name, worst = "", Score()
    if not values:
        return name, worst
    for effort in range(1 if rule.given else len(EFFORTS) - oracle.recipe.large):
        if effort == len(EFFORTS) - 1 and worst.value >= 2:
            break
        evidence = oracle.evidence(effort)
        for key, floor in (floors() if effort else {}).items():
            if key in evidence:
                evidence[key].floor = floor
        scores = [(key, score(x, evidence[key], rule)) for key, x in values.items()]
        name, worst = max(scores, key=lambda pair: pair[1].value)
        if worst.value <= 1:
            break
    return name, worst


def compared(
    seen: Observation, oracle: Oracle, rule: Rule, floors: Floors, without: set[str]
) -> tuple[Failure | None, float]:
    untouched = [name for name in oracle.mutated if name not in seen.values]
    inputs = oracle.fresh().inputs() if untouched else {}
    values = {name: calls.dense(inputs[name]) for name in untouched} | seen.values
    values = {name: x for name, x in values.items() if name not in without}
    name, worst = settled(values, oracle, rule, floors)
    if worst.value <= 1:
        return None, worst.value
    if name in untouched:
        detail = f"The reference changes {name} in place, and the candidate does not."
        return Failure(check="mutation", detail=detail), worst.value
    check: Check = "values" if name in seen.kinds or name in oracle.mutated else "gradient"
    evidence = oracle.evidence()[name]
    return explained(
        check, name, values[name], evidence, rule, worst, oracle.survey.ops
    ), worst.value


def coarsely(seen: Observation, oracle: Oracle, rule: Rule) -> Failure | None:
    """For when float64 does not fit in memory: the reference's own result, and a wide bound."""
    for name, actual in seen.values.items():
        native = oracle.native.values[name]
        share, typical = 0.0, 0.0
        if native.is_floating_point() and native.numel():
            share = 8 * max(oracle.nudge, torch.finfo(native.dtype).eps)
            sample = native.reshape(-1)[:: native.numel() // 65_536 | 1]
            typical = sample.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        wide = rule if rule.given else Rule(rule.nan_binds, rule.inf_binds, share, share * typical)
        evidence = Evidence(native, native, 0, loose=False)
        if (found := score(actual, evidence, wide)).value > 1:
            return explained("values", name, actual, evidence, wide, found, oracle.survey.ops)
    return None
