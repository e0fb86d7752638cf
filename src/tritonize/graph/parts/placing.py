"""Gradients that put elements back in their places with a mask, and a few odd ones."""

import math
from typing import Any

import torch
from torch import Tensor

from tritonize.graph.parts.steps import Rule, Steps

aten = torch.ops.aten
_MEAN = 1


def _into_zeros(view: Any) -> Rule:
    def rule(t: Steps, grad: Tensor, shape: list, *where: Any) -> Any:
        whole = grad.new_zeros(shape)
        view(whole, *where).copy_(grad)
        return whole

    return rule


def _scatter(adds: bool) -> Rule:
    """With one index a row, as in the gradient of `max(dim)` or of picking a label."""

    def rule(t: Steps, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
        if not x.ndim or not x.ndim == index.ndim == source.ndim:
            return NotImplemented
        shape = [1 if k == dim % x.ndim else size for k, size in enumerate(x.shape)]
        symbols = t.recorder.symbols
        if symbols.of(index.shape[dim]) != 1 or any(
            [*map(t.example, each.shape)] != [*map(t.example, shape)] for each in (index, source)
        ):
            return NotImplemented
        t.require_equal([*index.shape, *source.shape], shape * 2)
        is_picked = t.named(t.places(x, dim) == index, "is_picked")
        picked = x + torch.where(is_picked, source, 0) if adds else source.where(is_picked, x)
        return t.like(picked, x)

    return rule


def _spread(name: str, rank: int) -> Rule:
    """Only the shape of the pool's input matters, so it is not saved."""

    def rule(t: Steps, grad: Tensor, x: Tensor, *settings: Any) -> Any:
        return t.call(name, {"grad": grad, "rank": rank, "settings": list(settings)}, x.shape, x)

    return rule


def _loss_backward(slope: Any) -> Rule:
    def rule(t: Steps, grad: Tensor, x: Tensor, target: Tensor, reduction: int, *rest: Any) -> Any:
        gap = t.named(t.wide(x) - t.wide(target), "gap")
        grad = t.wide(grad) / math.prod(gap.shape) if reduction == _MEAN else t.wide(grad)
        return t.cast(slope(gap, *rest) * grad, x.dtype)

    return rule


def _smooth_l1_slope(gap: Tensor, beta: Any) -> Tensor:
    return (gap / beta).clamp(-1, 1) if beta else gap.sign()


def _binary_cross_entropy_backward(t: Steps, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    (target, weight, reduction), chance = rest, t.wide(x)
    slope = (chance - t.wide(target)) / (chance * (1 - chance)).clamp_min(1e-12)
    grad = t.wide(grad) / math.prod(x.shape) if reduction == _MEAN else t.wide(grad)
    return t.cast(slope * (grad if weight is None else grad * t.wide(weight)), x.dtype)


def _glu_backward(t: Steps, grad: Tensor, x: Tensor, dim: int) -> Any:
    halves = t.wide(x).unflatten(dim, (2, grad.shape[dim])).unbind(dim % x.ndim)
    value, gate, grad = halves[0], halves[1].sigmoid(), t.wide(grad)
    return t.cast(torch.cat([grad * gate, grad * value * gate * (1 - gate)], dim), x.dtype)


def _prelu_backward(t: Steps, grad: Tensor, x: Tensor, slope: Tensor) -> Any:
    return torch.where(x > 0, grad, grad * slope), torch.where(x > 0, 0, grad * x)


RULES: dict[str, Rule] = {
    "slice_backward": _into_zeros(aten.slice.Tensor),
    "select_backward": _into_zeros(aten.select.int),
    "diagonal_backward": _into_zeros(aten.diagonal.default),
    "scatter.src": _scatter(adds=False),
    "scatter_add": _scatter(adds=True),
    **{f"avg_pool{n}d_backward": _spread("unpool", n) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices_backward": _spread("max_unpool", n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d_backward": _spread("adaptive_unpool", n) for n in (2, 3)},
    "mse_loss_backward": _loss_backward(lambda gap: 2 * gap),
    "huber_loss_backward": _loss_backward(lambda gap, delta: gap.clamp(-delta, delta)),
    "smooth_l1_loss_backward": _loss_backward(_smooth_l1_slope),
    "binary_cross_entropy_backward": _binary_cross_entropy_backward,
    "_unsafe_index": lambda t, x, indices: aten.index.Tensor(x, indices),
    "glu_backward": _glu_backward,
    "_prelu_kernel_backward": _prelu_backward,
    "log_sigmoid_forward": lambda t, x: (aten.log_sigmoid(x), x.new_zeros(0)),
    "log_sigmoid_backward": lambda t, grad, x, _: t.like(t.wide(grad) * (-t.wide(x)).sigmoid(), x),
}
