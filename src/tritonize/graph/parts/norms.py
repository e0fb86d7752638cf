"""The normalisation layers and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonize.graph.parts.steps import Rule, Steps

MaybeTensor = Tensor | None


def _summed(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """To PyTorch, no dimensions would mean all of them."""
    return x.sum(list(dims), keepdim) if dims else x


def _trailing(t: Steps, x: Tensor, shape: Sequence[Any], *others: MaybeTensor) -> list[int]:
    for tensor in (x, *others):
        if tensor is not None:
            t.require_equal(tensor.shape[-len(shape) :], shape)
    return list(range(x.ndim - len(shape), x.ndim))


def _affine(t: Steps, x: Tensor, weight: MaybeTensor, bias: MaybeTensor = None) -> Tensor:
    x = x if weight is None else x * t.wide(weight)
    return x if bias is None else x + t.wide(bias)


def _statistics(t: Steps, variance: Tensor, mean: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
    t.named(variance, "variance")
    return t.named(mean, "mean"), t.named(torch.rsqrt(variance + eps), "rstd")


def _standardized(t: Steps, x: Tensor, mean: MaybeTensor, rstd: Tensor) -> Tensor:
    centred = t.wide(x) if mean is None else t.named(t.wide(x) - mean, "centred")
    return t.named(centred * rstd, "normed")


def _layer_norm(t: Steps, x: Tensor, shape: list, weight: Any, bias: Any, eps: Any) -> Any:
    dims = _trailing(t, x, shape, weight, bias)
    variance, mean = torch.var_mean(t.wide(x), dims, correction=0, keepdim=True)
    mean, rstd = _statistics(t, variance, mean, eps)
    out = _affine(t, _standardized(t, x, mean, rstd), weight, bias)
    return t.contiguous(out, x.dtype), mean, rstd


def _rms_norm(t: Steps, x: Tensor, shape: list, weight: MaybeTensor, eps: Any) -> Any:
    # The op takes plain ints, so a symbolic size does not survive in `shape`. Its caller checks it.
    dims, wide = _trailing(t, x, x.shape[-len(shape) :], weight), t.wide(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    square = t.named((wide * wide).mean(dims, keepdim=True), "mean_square")
    rstd = t.named(torch.rsqrt(square + eps), "rstd")
    return t.contiguous(_affine(t, t.named(wide * rstd, "normed"), weight), x.dtype), rstd


def _layer_norm_backward(
    t: Steps, grad: Tensor, x: Tensor, shape: list, mean: MaybeTensor, rstd: Tensor, *rest: Any
) -> Any:
    """Without a mean, it is an RMS norm's."""
    weight, bias, wanted = rest
    dims, grad = list(range(x.ndim - len(shape), x.ndim)), t.wide(grad)
    normed = _standardized(t, x, mean, rstd)
    scaled = t.named(_affine(t, grad, weight), "grad_normed")
    rest_of = scaled - normed * t.named((scaled * normed).mean(dims, keepdim=True), "projection")
    if mean is not None:
        rest_of = rest_of - t.named(scaled.mean(dims, keepdim=True), "drift")
    rows = range(dims[0])
    return (
        t.contiguous(rest_of * rstd, x.dtype) if wanted[0] else None,
        t.cast(_summed(grad * normed, rows), weight.dtype) if wanted[1] else None,
        t.cast(_summed(grad, rows), bias.dtype) if wanted[2] else None,
    )


def _rms_norm_backward(
    t: Steps, grad: Tensor, x: Tensor, shape: list, rstd: Tensor, weight: Any, wanted: list
) -> Any:
    wanted = [wanted[0], wanted[1] and weight is not None, False]
    return _layer_norm_backward(t, grad, x, shape, None, rstd, weight, None, wanted)[:2]


def _channels(t: Steps, x: Tensor, *vectors: MaybeTensor) -> list[Any]:
    """Each vector, ready to broadcast over `x`."""
    for vector in vectors:
        if vector is not None:
            t.require_equal(vector.shape, x.shape[1:2])
    return [None if v is None else t.along(t.wide(v), 1, x.ndim) for v in vectors]


def _plane_sums(t: Steps, x: Tensor, name: str) -> Tensor:
    """Planes are whole in memory, and many enough to fill the GPU."""
    return t.named(_summed(x, range(2, x.ndim)), name)


def _channel_moments(t: Steps, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 2:
        return torch.var_mean(x, [0], correction=0)
    spreads, means = torch.var_mean(x, list(range(2, x.ndim)), correction=0)
    mean = t.named(means, "plane_mean").mean(0)
    gap = means - mean
    return (t.named(spreads, "plane_variance") + gap * gap).mean(0), mean


def _batch_norm(t: Steps, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    running_mean, running_variance, training, momentum, eps = rest
    if training:
        variance, mean = _channel_moments(t, t.wide(x))
    else:
        variance, mean = t.wide(running_variance), t.wide(running_mean)
    rstd = t.named(torch.rsqrt(variance + eps), "rstd")
    centre, scale, weight, bias = _channels(t, x, t.named(mean, "mean"), rstd, weight, bias)
    out = t.like(_affine(t, _standardized(t, x, centre, scale), weight, bias), x)
    if not training:
        return out, rstd.new_zeros(0), rstd.new_zeros(0)
    count = torch.full_like(mean, math.prod([x.shape[0], *x.shape[2:]]))
    for running, new in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
        if running is not None:
            t.require_equal(running.shape, new.shape)
            old = t.wide(running)
            with torch.no_grad():
                running.copy_(torch.where(count > 0, (1 - momentum) * old + momentum * new, old))
    return out, mean, rstd


def _batch_norm_backward(t: Steps, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, rstd, training, eps, wanted = rest[:7]
    if not training:
        mean, rstd = running_mean, t.named(torch.rsqrt(t.wide(running_variance) + eps), "rstd")
    grad, (centre, scale, gain) = t.wide(grad), _channels(t, x, mean, rstd, weight)
    normed = _standardized(t, x, centre, scale)
    planes = _plane_sums(t, grad * normed, "plane_dot"), _plane_sums(t, grad, "plane_total")
    dot, total = t.named(planes[0].sum(0), "dot"), t.named(planes[1].sum(0), "total")
    if training:
        count = math.prod([x.shape[0], *x.shape[2:]])
        projection, drift = _channels(t, x, dot / count, total / count)
        grad = grad - normed * t.named(projection, "projection") - t.named(drift, "drift")
    dtype = (x if weight is None else weight).dtype
    return (
        t.like(grad * _affine(t, scale, gain), x) if wanted[0] else None,
        t.cast(dot, dtype) if wanted[1] else None,
        t.cast(total, dtype) if wanted[2] else None,
    )


def _with_reserve(t: Steps, x: Tensor, *rest: Any) -> Any:
    return *_batch_norm(t, x, *rest), x.new_zeros(0, dtype=torch.uint8)


def _legit_batch_norm(t: Steps, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """One overload has no running statistics."""
    return _batch_norm(t, x, weight, bias, *[None] * (5 - len(rest)), *rest)


def _in_mode(rule: Rule, training: bool) -> Rule:
    return lambda t, *args: rule(t, *args[:5], training, *args[5:])


def _vendor_backward(t: Steps, x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return _batch_norm_backward(t, grad, x, *rest[:5], True, rest[5], [True] * 3)


def _grouped(x: Tensor, groups: Any) -> Tensor:
    return x.unflatten(1, (groups, x.shape[1] // groups))


def _group_standardized(t: Steps, x: Tensor, mean: Tensor, rstd: Tensor, groups: Any) -> Tensor:
    centre, scale = (t.along(each, 1, x.ndim + 1) for each in (mean, rstd))
    return _standardized(t, _grouped(x, groups), centre, scale)


def _group_norm(t: Steps, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    groups, eps = rest[3:]
    # On empty planes, PyTorch gives the weight a gradient of NaN.
    t.recorder.symbols.decide_emptiness(x.shape[2:])
    dims = list(range(2, x.ndim + 1))
    variance, mean = torch.var_mean(_grouped(t.wide(x), groups), dims, correction=0)
    mean, rstd = _statistics(t, variance, mean, eps)
    normed = _group_standardized(t, x, mean, rstd, groups).reshape(x.shape)
    return t.like(_affine(t, normed, *_channels(t, x, weight, bias)), x), mean, rstd


def _group_norm_backward(
    t: Steps, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any
) -> Any:
    groups, wanted = rest[3:]
    grad, normed = t.wide(grad), _group_standardized(t, x, mean, rstd, groups)
    dots = _plane_sums(t, grad * normed.reshape(x.shape), "plane_dot")
    totals = _plane_sums(t, grad, "plane_total")
    count, rank = math.prod(normed.shape[2:]), normed.ndim
    projection, drift = (
        t.along(t.named(_grouped(_affine(t, sums, weight), groups).sum(2) / count, name), 1, rank)
        for sums, name in ((dots, "projection"), (totals, "drift"))
    )
    scaled = _grouped(_affine(t, grad, *_channels(t, x, weight)), groups)
    result = (scaled - normed * projection - drift) * t.along(rstd, 1, rank)
    dtype = (x if weight is None else weight).dtype
    return (
        t.like(result.reshape(x.shape), x) if wanted[0] else None,
        t.cast(dots.sum(0), dtype) if wanted[1] else None,
        t.cast(totals.sum(0), dtype) if wanted[2] else None,
    )


RULES: dict[str, Rule] = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    **dict.fromkeys(["native_batch_norm", "miopen_batch_norm"], _batch_norm),
    "cudnn_batch_norm": _with_reserve,
    "_native_batch_norm_legit": _legit_batch_norm,
    "_native_batch_norm_legit_no_training": _in_mode(_batch_norm, False),
    "_batch_norm_with_update": _in_mode(_with_reserve, True),
    "_batch_norm_no_update": _in_mode(_with_reserve, False),
    **dict.fromkeys(["native_batch_norm_backward", "batch_norm_backward"], _batch_norm_backward),
    **dict.fromkeys(["cudnn_batch_norm_backward", "miopen_batch_norm_backward"], _vendor_backward),
}
