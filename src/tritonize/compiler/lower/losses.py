"""Losses that compare element with element. PyTorch defines the others by ops that are lowered."""

from collections.abc import Callable
from typing import Any

import sympy

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.reductions import Along

_NONE, _MEAN = 0, 1


def _smooth_l1(x: Expr, target: Expr, beta: float) -> Expr:
    gap = f.absolute(x - target)
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta) if beta else gap


def _huber(x: Expr, target: Expr, delta: float) -> Expr:
    gap = f.absolute(x - target)
    return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _binary(x: Expr, target: Expr, weight: Expr | None) -> Expr:
    loss = (target - 1) * f.maximum(f.log1p(-x), -100) - target * f.maximum(f.log(x), -100)
    return loss if weight is None else loss * weight


def _binary_with_logits(x: Expr, target: Expr, weight: Expr | None, positive: Expr | None) -> Expr:
    likelihood = f.log_sigmoid(x)
    if positive is not None:
        likelihood *= (positive - 1) * target + 1
    loss = (1 - target) * x - likelihood
    return loss if weight is None else loss * weight


def _broadcast_shape(tensors: list[Array]) -> Index:
    def size(dim: int) -> Any:
        sizes = (x.shape[dim] for x in tensors if len(x.shape) >= -dim)
        return next((size for size in sizes if size != 1), sympy.S.One)

    return tuple(map(size, range(-max(len(x.shape) for x in tensors), 0)))


def _loss(formula: Callable[..., Expr], operands: int = 2) -> Lowering:
    """The op takes that many tensors, then the reduction, then the formula's own numbers."""

    def lowering(call: Call, *args: Any) -> Body:
        given, (reduction, *numbers) = args[:operands], args[operands:]
        if not call.dtype.is_floating_point:
            raise UnsupportedError

        def body(read: Reader, index: Index) -> Expr:
            values = (None if x is None else call.operand(read, x, index) for x in given)
            return formula(*values, *numbers)

        if reduction == _NONE:
            return body
        losses = call.step(None, _broadcast_shape([x for x in given if x is not None]), body)
        if losses.shape == given[0].shape:
            losses.order = given[0].order
        along = Along.of(call, losses)
        if reduction == _MEAN:
            return along.result(along.average(None, along.value))
        return along.result(along.reduced(None, "sum", along.value))

    return lowering


LOWERINGS: dict[str, Lowering] = {
    "mse_loss": _loss(lambda x, target: (x - target) * (x - target)),
    "smooth_l1_loss": _loss(_smooth_l1),
    "huber_loss": _loss(_huber),
    "soft_margin_loss": _loss(lambda x, target: f.log1p(f.exp(-x * target))),
    "binary_cross_entropy": _loss(_binary, operands=3),
    "binary_cross_entropy_with_logits": _loss(_binary_with_logits, operands=4),
}
