"""Say which elements are wrong, in what pattern, and what is likely to have caused it."""

import torch

from tritonize.records.verdict import Check, Failure
from tritonize.verify.calls import bits
from tritonize.verify.guards import poisoned
from tritonize.verify.tolerance import PIECE, Evidence, Rule, Score, wrong_elements


def explained(
    check: Check,
    name: str,
    actual: torch.Tensor,
    evidence: Evidence,
    rule: Rule,
    score: Score,
    ops: set[str],
) -> Failure:
    count = actual.numel()
    if not score.wrong:
        detail = (
            f"No element of {name} is far off, but together their errors are {score.rms:.2g} "
            "times what rounding explains."
        )
        return Failure(check=check, detail=detail, cause=_precision(1e-4, evidence, ops))

    index = [int(i) for i in torch.unravel_index(torch.tensor(score.index), actual.shape)]
    got, expected = (tensor[tuple(index)].item() for tensor in (actual, evidence.native))
    where = f"{name}{index}" if index else name
    digits = 17 if actual.itemsize == 8 or not actual.is_floating_point() else 8
    among = f"{score.wrong:,} of {count:,} elements of {name}"
    detail = (
        f"{where} is {got:.{digits}g} and should be {expected:.{digits}g} "
        f"(allowed error {score.allowed:.2g})."
    )
    if count > 1:
        detail = f"{among} {'is' if score.wrong == 1 else 'are'} wrong: {detail}"
    wrong = wrong_elements(actual, evidence, rule)
    pattern, cause = _pattern(wrong)
    if count > PIECE:
        return Failure(check=check, detail=detail, pattern=pattern, cause=cause)

    actual = actual.to(wrong.device)
    if (poisoned(actual) | ~wrong).all():
        detail = f"{among} were never written, or come from memory that never was."
        cause = cause or "The grid is too small, or a store's mask too narrow."
        return Failure(check="unwritten", detail=detail, pattern=pattern, cause=cause)
    return Failure(
        check=check,
        detail=detail,
        pattern=pattern,
        cause=_cause(actual, evidence, wrong, ops) or cause,
    )


def _pattern(wrong: torch.Tensor) -> tuple[str, str]:
    """A sentence on where the wrong elements lie, and the cause that it suggests."""
    for axis in reversed(range(wrong.dim())):
        size = wrong.shape[axis]
        others = [other for other in range(wrong.dim()) if other != axis]
        hit = (wrong.any(others) if others else wrong).nonzero().flatten()
        first, last, along = int(hit[0]), int(hit[-1]), f"along axis {axis}"
        if len(hit) == size or size < 5:
            continue
        run = last - first + 1 == len(hit)
        block = first & -first
        if run and last == size - 1 and block >= 16 and len(hit) < block:
            return (
                f"They fill the last, partial block {along}, from {first}.",
                "The grid or a loop rounds down, or a mask is wrong.",
            )
        if len(hit) == 1 and first in (0, size - 1):
            end = "first" if first == 0 else "last"
            return f"They all lie at the {end} index {along}.", "A bound is off by one."
        if run and last == size - 1 and first == 1:
            return f"Only index 0 {along} is right.", "A stride or an offset is wrong."
        if run and last == size - 1 and first == block:
            return (
                f"All from index {first} {along} are wrong.",
                "Only the first block is handled rightly.",
            )
        steps = hit.diff().unique()
        if len(hit) > 2 and len(steps) == 1 and steps[0] > 1:
            step = int(steps[0])
            return (
                f"They lie at one index in {step} {along}, from {first}.",
                "A step or a block's edge is wrong.",
            )
    return "", ""


def _cause(actual: torch.Tensor, evidence: Evidence, wrong: torch.Tensor, ops: set[str]) -> str:
    got, expected = actual[wrong].double(), evidence.native[wrong].double()
    if (expected.isnan() & ~got.isnan()).all():
        return (
            "NaN is dropped, as tl.maximum, tl.minimum and tl.max do. The first two keep it with "
            "propagate_nan=tl.PropagateNan.ALL."
        )
    if not got.isfinite().any() and expected.isfinite().all():
        return "An overflow, inf - inf, 0 / 0, or a read of memory that was never written."
    if len(got) > 1 and not got.any():
        return "The wrong elements are all zero: they are masked off, or never added to."
    if len(got) > 1 and torch.equal(*(bits(t).sort().values for t in (got, expected))):
        return "The right values are in the wrong places: an index or a stride is wrong."
    if len(got) > 3 and got.isfinite().all() and expected.isfinite().all():
        ratio, gap = got / expected, got - expected
        if ratio.std() < 0.02 * (ratio.mean() - 1).abs():
            return f"They are {ratio.mean():.5g} times the right values: a scale is wrong."
        if gap.std() < 0.02 * gap.mean().abs():
            return f"They are off by {gap.mean():.5g}: a constant term is wrong."
    relative = (
        (got - expected).abs().max() / evidence.native.double().nan_to_num(0, 0, 0).abs().max()
    ).item()
    return _precision(relative, evidence, ops) if actual.is_floating_point() else ""


def _precision(relative: float, evidence: Evidence, ops: set[str]) -> str:
    if not relative < 0.01:
        return ""
    if evidence.native.dtype == torch.float32 and ops & {"mm", "bmm", "addmm", "baddbmm"}:
        return (
            'The error is of the size of TF32, the default of tl.dot: pass input_precision="ieee" '
            'or "tf32x3", or check with --tf32.'
        )
    return "The error is small: a lower precision inside, an approximation, or a wrong epsilon."
