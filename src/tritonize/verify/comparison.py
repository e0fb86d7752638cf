"""Set one observation against the oracle: structure, aliasing, mutation, then values."""

from collections.abc import Callable

import torch

from tritonize.problem.tensors import pieces
from tritonize.records.verdict import Check, Failure
from tritonize.verify import calls
from tritonize.verify.calls import Observation
from tritonize.verify.explain import explained
from tritonize.verify.oracle import EFFORTS, Oracle
from tritonize.verify.tolerance import Evidence, Rule, Score, score

Floors = Callable[[], dict[str, float]]

_TF32_EPS = 2.0**-10
_GROSS = 64
"""Times the coarse bound: more than the reference's own error could explain."""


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
    # TF32's error is known only from draws, and among millions of elements some have bad luck.
    unlucky = oracle.recipe.large and oracle.tf32
    for effort in range(1 if rule.given else len(EFFORTS) - oracle.recipe.large + unlucky):
        if effort == len(EFFORTS) - 1 and worst.value >= (4 if unlucky else 2):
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


def surely_right(seen: Observation, oracle: Oracle) -> bool:
    """Whether all values are so near the reference's own that float64 could not fail them.

    The error is then at most the reference's own plus the least that conditioning allows.
    """

    def near(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        ours = ours.to(theirs.device)
        if not theirs.is_floating_point() or theirs.itemsize < 4:
            return torch.equal(calls.bits(ours), calls.bits(theirs))
        return torch.equal(ours, theirs) or torch.allclose(ours, theirs, 1.9 * oracle.nudge, 0)

    native = oracle.native.values
    return seen.values.keys() == native.keys() and all(
        all(map(near, pieces(actual), pieces(native[name]))) for name, actual in seen.values.items()
    )


def tf32_share(oracle: Oracle) -> float:
    """The relative error that TF32 adds, where the reference may use it."""
    return 8 * _TF32_EPS * oracle.tf32


def coarse_share(oracle: Oracle, dtype: torch.dtype) -> float:
    """The relative error that is allowed where float64 is not known."""
    if not dtype.is_floating_point:
        return 0.0
    return max(8 * oracle.nudge, 8 * torch.finfo(dtype).eps, tf32_share(oracle))


def coarsely(seen: Observation, oracle: Oracle, rule: Rule) -> Failure | None:
    """For when float64 does not fit in memory: the reference's own result, and a wide bound."""
    for name, actual in seen.values.items():
        native = oracle.native.values[name]
        share, typical = coarse_share(oracle, native.dtype), 0.0
        if native.is_floating_point() and native.numel():
            sample = native.reshape(-1)[:: native.numel() // 65_536 | 1]
            typical = sample.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        wide = rule if rule.given else Rule(rule.nan_binds, rule.inf_binds, share, share * typical)
        evidence = Evidence(native, native, 0, loose=False)
        found = score(actual, evidence, wide)
        if 1 < found.value < _GROSS and not rule.given:
            # The reference's own sum of millions may be what is off. One run takes little memory.
            exact = oracle.evidence()[name].exact.to(native.dtype)
            evidence = Evidence(exact, exact, 0, loose=False)
            found = score(actual, evidence, wide)
        if found.value > 1:
            return explained("values", name, actual, evidence, wide, found, oracle.survey.ops)
    return None
