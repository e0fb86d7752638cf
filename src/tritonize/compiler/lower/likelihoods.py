"""The losses over classes: negative log likelihood and cross entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, const, position, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.indexing import picked
from tritonize.compiler.lower.reductions import Along

_NONE, _MEAN = 0, 1


@dataclass(frozen=True)
class _Samples:
    """Scores by class, and a target for each sample. An index is one into the scores."""

    along: Along
    target: Array
    weight: Array | None
    ignored: Any

    @property
    def dim(self) -> int:
        return self.along.dims[0]

    def label(self, read: Reader, index: Index) -> Expr:
        rest = index[: self.dim] + index[self.dim + 1 :]
        return cast(read(self.target, rest or (0,) * len(self.target.shape)), torch.int64)

    def score(self, read: Reader, index: Index) -> Expr:
        at = (*index[: self.dim], self.label(read, index), *index[self.dim + 1 :])
        return cast(picked(read, self.along.x, at), self.along.call.working)

    def weighted(self, read: Reader, value: Expr, label: Any) -> Expr:
        if self.weight is None:
            return value
        return value * cast(picked(read, self.weight, [label]), value.dtype)

    def unless_ignored(self, read: Reader, index: Index, value: Expr) -> Expr:
        return where(f.equal(self.label(read, index), position(self.ignored)), 0, value)

    def share(self, read: Reader, index: Index) -> Expr:
        """What a sample adds to the divisor of the mean."""
        one = const(1, self.along.call.working)
        return self.unless_ignored(read, index, self.weighted(read, one, self.label(read, index)))


def _samples(call: Call, x: Array, target: Array, weight: Any, ignored: Any) -> _Samples:
    if not x.dtype.is_floating_point or (weight is not None and len(weight.shape) != 1):
        raise UnsupportedError
    return _Samples(Along.of(call, x, min(len(x.shape) - 1, 1)), target, weight, ignored)


def _reduced(
    samples: _Samples, loss: Body, share: Body | None, reduction: int, is_costly: bool
) -> Body:
    """Without `share`, each sample counts once. A costly loss is stored before it is summed."""
    along, call = samples.along, samples.along.call
    if reduction == _NONE:
        return along.result(loss)
    losses = call.step("losses", along.shape, loss)
    batch = Along.of(call, losses)
    is_stored = is_costly and batch.count != 1
    total = batch.reduced(
        "total", "sum", lambda r, i: (r.from_memory if is_stored else r)(losses, i)
    )
    if reduction != _MEAN:
        return batch.result(total)
    if share is None:
        return batch.result(lambda r, i: r(total, i) / const(batch.count, call.working))
    counted = batch.reduced("counted", "sum", share)
    return batch.result(lambda read, index: read(total, index) / read(counted, index))


def _nll(call: Call, x: Array, target: Array, weight: Any, reduction: int, ignored: Any) -> Body:
    samples = _samples(call, x, target, weight, ignored)

    def loss(read: Reader, index: Index) -> Expr:
        value = samples.weighted(read, -samples.score(read, index), samples.label(read, index))
        return samples.unless_ignored(read, index, value)

    return _reduced(samples, loss, samples.share, reduction, is_costly=False)


Surprise = Callable[[Reader, Index, Expr], Expr]
"""Minus the log probability that a score has in its row."""


def _smoothed(samples: _Samples, surprise: Surprise) -> Body:
    """The weighted mean of the surprise over all classes, from the same pass as the maximum."""
    along, dim, weight = samples.along, samples.dim, samples.weight
    classes = const(along.count, along.call.working)

    def centre(read: Reader, index: Index) -> Expr:
        # Scores are summed as distances from one of them, or a common offset would cancel.
        score = samples.score(read, index)
        return where(f.absolute(score) < 1e30, score, 0)

    def gap(read: Reader, index: Index) -> Expr:
        return samples.weighted(read, centre(read, index) - along.value(read, index), index[dim])

    gaps = along.reduced("gaps", "sum", gap)
    weights = weight and Along.of(along.call, weight)
    mass = weights and weights.reduced("weights", "sum", weights.value)

    def body(read: Reader, index: Index) -> Expr:
        base = surprise(read, index, centre(read, index))
        base = base * (read(mass, [0]) / classes) if mass else base
        return base + read(gaps, index) / classes

    return body


def _cross_entropy(
    call: Call, x: Array, target: Array, weight: Any, reduction: int, ignored: Any, smoothing: Any
) -> Body:
    samples = _samples(call, x, target, weight, ignored)
    along, spread = samples.along, const(smoothing, call.working)
    peak, total = along.exponentials()
    kept = const(1 - sympy.sympify(smoothing), call.working)

    def surprise(read: Reader, index: Index, score: Expr) -> Expr:
        return (read(peak, index) - score) + f.log(read(total, index))

    if target.dtype.is_floating_point:

        def term(read: Reader, index: Index) -> Expr:
            chance = cast(read(target, index), call.working)
            if smoothing != 0:
                chance = chance * kept + spread / const(along.count, call.working)
            value = surprise(read, index, along.value(read, index)) * chance
            return samples.weighted(read, value, index[samples.dim])

        expected = along.reduced("expected", "sum", term)
        return _reduced(samples, lambda r, i: r(expected, i), None, reduction, is_costly=True)

    smoothed = _smoothed(samples, surprise)

    def loss(read: Reader, index: Index) -> Expr:
        value = surprise(read, index, samples.score(read, index))
        value = samples.weighted(read, value, samples.label(read, index))
        if smoothing != 0:
            value = value * kept + smoothed(read, index) * spread
        return samples.unless_ignored(read, index, value)

    return _reduced(samples, loss, samples.share, reduction, is_costly=True)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(["nll_loss", "nll_loss_nd"], _nll),
    "cross_entropy_loss": _cross_entropy,
}
