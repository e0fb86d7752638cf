"""Softmax, the losses over classes, dropout, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from tritonize.graph.parts.steps import Rule, Steps

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _log_softmax(t: Steps, x: Tensor, dim: int, half_to_float: bool) -> Any:
    """The peak stays apart from the logarithm, which a large common offset would round away."""
    if not x.ndim or not t.example(x.shape[dim]):
        return NotImplemented
    wide = t.wide(x)
    shifted = t.named(wide - t.named(wide.amax(dim, keepdim=True), "peak"), "shifted")
    total = t.named(shifted.exp().sum(dim, keepdim=True), "total")
    out = shifted - t.named(total.log(), "log_total")
    return t.contiguous(out, torch.float32 if half_to_float else x.dtype)


def _log_softmax_backward(t: Steps, grad: Tensor, out: Tensor, dim: int, dtype: Any) -> Any:
    grad = total = t.wide(grad)
    if grad.ndim:
        shape = [1 if k == dim % grad.ndim else size for k, size in enumerate(grad.shape)]
        total = t.call("sparse_sum", {"self": grad, "dim": dim}, shape, grad)
    chances = t.named(t.wide(out).exp(), "probabilities")
    return t.contiguous(grad - chances * t.named(total, "grad_total"), dtype)


def _softmax_backward(t: Steps, grad: Tensor, out: Tensor, dim: int, dtype: Any) -> Any:
    grad, out = t.wide(grad), t.wide(out)
    expected = t.named((grad * out).sum(dim, keepdim=True), "expected")
    return t.contiguous(out * (grad - expected), dtype)


def _safe_softmax(t: Steps, x: Tensor, dim: int, dtype: Any) -> Any:
    """Attention's: a row that is masked altogether gives zeros."""
    is_masked = (x == -torch.inf).all(dim, keepdim=True)
    return aten.softmax.int(x, dim, dtype).masked_fill(is_masked, 0)


def _shares(t: Steps, x: Tensor, target: Tensor, weight: Any, ignored: Any) -> tuple[Any, Any]:
    """Whether each sample counts, and for how much."""
    counts = t.named(target.long() != ignored, "counts")
    if weight is None:
        return counts, counts.to(t.wide(x).dtype)
    return counts, torch.take(t.wide(weight), target.long()).masked_fill(~counts, 0)


def _nll(t: Steps, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any) -> Any:
    """The divisor stays in full precision: only the rule for the gradient reads it."""
    wide = None if weight is None else t.wide(weight)
    loss = t.named(aten.nll_loss_nd(t.wide(x), target, wide, _NONE, ignored), "losses")
    counted = t.named(_shares(t, x, target, weight, ignored)[1].sum(), "counted")
    if reduction != _NONE:
        # The kernel that has a row's statistics also picks its loss, and a small one adds those.
        loss = t.call("stored", {"self": loss}, loss.shape, loss).sum()
    return t.cast(loss / counted if reduction == _MEAN else loss, x.dtype), counted


def _nll_backward(t: Steps, grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
    weight, reduction, ignored, counted = rest
    dim, (counts, shares) = min(x.ndim - 1, 1), _shares(t, x, target, weight, ignored)
    grad = t.wide(grad) / counted if reduction == _MEAN else t.wide(grad)
    grad = t.named((-grad * shares).masked_fill(~counts, 0), "grad_picked")
    if x.ndim > 1:
        grad, target = grad.unsqueeze(dim), target.unsqueeze(dim)
    is_target = t.named(t.places(x, dim) == target, "is_target")
    return t.contiguous(torch.where(is_target, grad, 0), x.dtype)


def _dropout(t: Steps, x: Tensor, p: Any, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = t.named(torch.rand_like(x, dtype=torch.float32) >= p, "kept")
    return _dropout_backward(t, x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


def _dropout_backward(t: Steps, grad: Tensor, kept: Tensor, scale: Any) -> Any:
    return t.like(t.wide(grad) * kept * scale, grad)


RULES: dict[str, Rule] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_softmax_backward_data": _softmax_backward,
    "_safe_softmax": _safe_softmax,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _nll_backward),
    "native_dropout": _dropout,
    "native_dropout_backward": _dropout_backward,
}
