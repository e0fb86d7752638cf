"""Judge a result that is too large to have in float64, where its rows do not depend on each other.

The first and the last rows get the whole rule. So does any slice that is further from the
reference's own result than twice what has passed that rule.
"""

import contextlib
import math

import torch

from tritonize.problem.tensors import pieces
from tritonize.verify import comparison
from tritonize.verify.calls import Call, Observation
from tritonize.verify.memory import raise_if_ran_out
from tritonize.verify.oracle import Oracle
from tritonize.verify.tolerance import Rule
from tritonize.verify.trees import leaves, rebuilt
from tritonize.verify.trial import Ruling

SLICED_FROM = 1 << 26
_SLICE = 1 << 24


def row_arguments(small: Oracle) -> tuple[int, ...]:
    """The places of the arguments whose row `i` alone decides row `i` of every result."""
    call, whole = small.fresh(), small.evidence()
    flat = enumerate(leaves(call.args))
    lengths = {i: len(x) for i, x in flat if isinstance(x, torch.Tensor) and x.dim()}
    rows = next(iter(lengths.values()), 0)
    if rows < 3 or small.mutated or small.survey.seeded:
        return ()

    def agrees(places: tuple[int, ...], part: slice) -> bool:
        found = Oracle(small.problem, small.recipe, small.device, _sliced(call, places, part))
        pairs = [(x.exact, whole[name].exact[part]) for name, x in found.evidence().items()]
        return all(
            one.shape == other.shape and torch.allclose(one, other, 1e-9, 1e-12, equal_nan=True)
            for one, other in pairs
        )

    alike = tuple(place for place, length in lengths.items() if length == rows)
    for places in (alike, alike[:1]):
        with contextlib.suppress(Exception):  # The reference refuses the slice.
            if agrees(places, slice(1, None)) and agrees(places, slice(None, -1)):
                return places
    return ()


def ruling_on(
    seen: Observation, oracle: Oracle, places: tuple[int, ...], rule: Rule
) -> Ruling | None:
    """None if this trial cannot be cut into slices after all."""
    native, call = oracle.native.values, oracle.fresh()
    rows = len(leaves(call.args)[places[0]])
    if seen.values.keys() != native.keys() or any(x.shape[:1] != (rows,) for x in native.values()):
        return None
    step = max(rows * _SLICE // oracle.recipe.elements, 1)
    parts = [slice(start, start + step) for start in range(0, rows, step)]
    if rows % step:  # A short slice would say little about the others.
        parts[-1] = slice(max(rows - step, 0), rows)
    typical = {name: _typical(x[parts[0]]) for name, x in native.items()}
    passed, worst = dict.fromkeys(native, 0.0), 0.0
    for count, part in enumerate([*parts[-1:], *parts[:-1]]):
        values = {name: x[part].to(oracle.device) for name, x in seen.values.items()}
        off = {name: _deviation(x, native[name][part], typical[name]) for name, x in values.items()}
        if count >= 2 and not rule.given and all(off[name] <= 2 * passed[name] for name in off):
            continue
        ruling = _whole_rule(values, oracle, _sliced(call, places, part), rule)
        if ruling is None:
            return None
        if failure := ruling.failure:
            counted = f"Only rows {part.start:,} to {part.stop - 1:,} are counted, from 0."
            failure.pattern = f"{counted} {failure.pattern}".strip()
            return ruling
        worst = max(worst, ruling.score)
        for name, deviation in off.items():
            # An element that is ill-conditioned must not excuse those that are not.
            most = comparison.coarse_share(oracle, native[name].dtype) / 2
            passed[name] = max(passed[name], min(deviation, most))
    return Ruling(None, worst)


def _whole_rule(
    values: dict[str, torch.Tensor], whole: Oracle, call: Call, rule: Rule
) -> Ruling | None:
    try:
        oracle = Oracle(whole.problem, whole.recipe, whole.device, call)
    except Exception as error:  # It refuses a single row, say.
        raise_if_ran_out(error)
        return None
    if any(values[name].shape != x.shape for name, x in oracle.native.values.items()):
        return None

    def floors() -> dict[str, float]:
        return {name: item.lower_quartile() for name, item in oracle.evidence(1).items()}

    seen = Observation(oracle.native.kinds, values)
    return Ruling(*comparison.compared(seen, oracle, rule, floors, set()))


def _sliced(call: Call, places: tuple[int, ...], part: slice) -> Call:
    flat = leaves(call.args)
    # Copies, or each run of the reference would copy all of their storage.
    cut = {id(flat[place]): flat[place][part].clone() for place in places}
    flat = [cut[id(x)] if place in places else x for place, x in enumerate(flat)]
    return Call(call.function, rebuilt(call.args, flat), call.names, call.renamed)


def _typical(native: torch.Tensor) -> float:
    sizes = native.reshape(-1)[:: native.numel() // 65_536 | 1].double().abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return sizes.median().item() if len(sizes) else 0.0


def _deviation(actual: torch.Tensor, native: torch.Tensor, typical: float) -> float:
    """The largest difference, over the size of its element plus that of a typical one."""
    if not (native.is_floating_point() and native.numel()):
        return 0.0 if torch.equal(actual, native) else math.inf
    worst = []
    for ours, theirs in zip(pieces(actual), pieces(native), strict=True):
        if theirs.itemsize < 4:
            ours, theirs = ours.float(), theirs.float()
        shares = (ours - theirs).abs_().div_(theirs.abs().add_(typical))
        worst.append(shares.masked_fill_(ours == theirs, 0).max())
    return torch.stack(worst).max().nan_to_num(math.inf, math.inf).item()
