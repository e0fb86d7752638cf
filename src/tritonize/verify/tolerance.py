"""How far a right kernel may be from the float64 result. docs/checking.md derives the rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

PIECE = 1 << 24
"""Large results are compared this many elements at a time."""
_RMS_FROM = 256


def distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """|one - other| in float64. NaN equals NaN, and is infinitely far from all else."""
    if not one.is_floating_point() and not other.is_floating_point():
        # float64 cannot tell large integers apart.
        return (one.double() - other.double()).abs_().clamp_(min=1).mul_(one != other)
    one, other = one.double(), other.double()
    same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


class Evidence:
    """One tensor of the reference's answer, and how uncertain each element is."""

    def __init__(self, native: torch.Tensor, exact: torch.Tensor, nudge: float, loose: bool):
        self.native, self.exact, self.nudge = native, exact, nudge
        self.loose = loose
        """Whether the order of ties is left open, as by `sort`."""
        self.floor = 0.0
        self.squares: torch.Tensor | None = None
        self.draws = 0
        self.moved: torch.Tensor | None = None
        self.on_gpu: torch.Tensor | None = None
        """The reference's error on the GPU, where `native` is from the CPU."""
        self.in_tf32: torch.Tensor | None = None
        """The reference's result, flattened, with operands rounded to TF32 where they may be."""

    def add_error(self, error: torch.Tensor) -> None:
        error = error.contiguous().square_()
        self.squares = error if self.squares is None else self.squares.add_(error)
        self.draws += 1

    def add_move(self, move: torch.Tensor) -> None:
        move = move.contiguous()
        self.moved = move if self.moved is None else torch.maximum(self.moved, move, out=move)

    def lower_quartile(self) -> float:
        """Of the conditioning term, where that is not zero."""
        if not self.native.is_floating_point():
            return 0.0
        step = slice(None, None, self.exact.numel() // 65_536 | 1)
        terms = self.conditioning(step, self.exact.reshape(-1)[step].double())
        terms = terms[(terms > 0) & terms.isfinite()]
        return terms.quantile(0.25).item() if len(terms) else 0.0

    def conditioning(self, part: slice, exact: torch.Tensor) -> torch.Tensor:
        term = exact.abs().nan_to_num_(0, 0).mul_(self.nudge * self.native.is_floating_point())
        if self.moved is not None:
            term = torch.maximum(term, self.moved.reshape(-1)[part])
        return term.mul_(2)


@dataclass(frozen=True)
class Rule:
    nan_binds: bool
    """Whether the candidate must give NaN where the reference does."""
    inf_binds: bool
    """Whether NaN will not do for an infinity."""
    rtol: float | None = None
    atol: float | None = None

    @property
    def given(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Score:
    """Errors as shares of what is allowed: over 1 fails."""

    worst: float = 0.0
    rms: float = 0.0
    index: int = 0
    """Of the worst element, flattened."""
    allowed: float = 0.0
    wrong: int = 0

    @property
    def value(self) -> float:
        return max(self.worst, self.rms)


def score(actual: torch.Tensor, evidence: Evidence, rule: Rule) -> Score:
    worst, index, allowed, wrong, squares = 0.0, 0, 0.0, 0, 0.0
    for start, shares, bound, rms_shares in _pieces(actual, evidence, rule):
        largest, at = shares.max(0)
        if largest.item() > worst:
            worst, index, allowed = largest.item(), start + int(at), bound[at].item()
        wrong += int((shares > 1).sum())
        squares += rms_shares.square().sum().item() if rms_shares is not None else 0
    count = actual.numel()
    return Score(
        worst, math.sqrt(squares / count) if count >= _RMS_FROM else 0, index, allowed, wrong
    )


def wrong_elements(actual: torch.Tensor, evidence: Evidence, rule: Rule) -> torch.Tensor:
    parts = [shares > 1 for _, shares, _, _ in _pieces(actual, evidence, rule)]
    return torch.cat(parts).view(actual.shape)


def _pieces(
    actual: torch.Tensor, evidence: Evidence, rule: Rule
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    """For each piece: its start, the errors' shares, the bounds, and the shares for the RMS."""
    flat = [tensor.reshape(-1) for tensor in (actual, evidence.native, evidence.exact)]
    for start in range(0, actual.numel(), PIECE):
        part = slice(start, start + PIECE)
        got, native, exact = (tensor[part].to(evidence.native.device) for tensor in flat)
        if got.is_floating_point():
            got, native, exact = got.double(), native.double(), exact.double()
        if rule.given:
            error, tight = distance(got, native), None
            bound = (rule.atol or 0) + (rule.rtol or 0) * native.double().abs().nan_to_num(0, 0)
        else:
            error = distance(got, exact)
            bound, tight = _bounds(evidence, part, native, exact)
        excused = (error == 0) | bound.isinf()
        if not rule.nan_binds:
            excused |= native.isnan()
        if not rule.inf_binds:
            excused |= native.isinf() & got.isnan()
        shares = (error / bound).masked_fill_(excused, 0)
        yield (
            start,
            shares,
            bound,
            None if tight is None else (error / tight).masked_fill_(excused, 0),
        )


def _bounds(
    evidence: Evidence, part: slice, native: torch.Tensor, exact: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    own = distance(native, exact)
    if evidence.squares is not None:
        own = torch.maximum(own, (evidence.squares.reshape(-1)[part] / evidence.draws).sqrt_())
    if evidence.on_gpu is not None:
        own = torch.maximum(own, evidence.on_gpu.reshape(-1)[part] / 2)
    if evidence.in_tf32 is not None:
        own = torch.maximum(own, distance(evidence.in_tf32[part], exact))
    conditioning = evidence.conditioning(part, exact.double())
    if not native.is_floating_point():
        bound = 8 * own + conditioning
        return (bound.masked_fill_(bound > 0, math.inf) if evidence.loose else bound), None
    conditioning.clamp_(min=evidence.floor)
    kind = torch.finfo(evidence.native.dtype)
    # Approximate instructions flush subnormals to zero, except in types with few exponent bits.
    least = kind.tiny if kind.tiny < 1e-30 else kind.tiny * kind.eps
    power = (exact.view(torch.int64) & (0x7FF << 52)).view(torch.float64).nan_to_num_(0, 0)
    ulp = power.mul_(kind.eps).clamp_(min=least)
    return 8 * own + conditioning + 2 * ulp, 2 * own + conditioning + (ulp / 4).clamp_(min=least)
