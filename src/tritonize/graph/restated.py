"""Ops that are recorded as a few others, in PyTorch's terms, so that autograd follows too.

Each function takes the op's arguments. It returns NotImplemented, before it runs anything, to leave
the op whole.
"""

import functools
from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from tritonize.compat.fake import Op, suggested_layout
from tritonize.graph.cells import CELLS

aten = torch.ops.aten
# PyTorch multiplies by the factor's float32 reciprocal, which further up may fall short.
_EXACT_FACTORS = range(1, 17)


def _like(result: Tensor, x: Tensor) -> Tensor:
    """A new tensor, which is channels-last if `x` is."""
    return result.clone(memory_format=suggested_layout(x))


def _shuffled(result: Tensor, x: Tensor) -> Tensor:
    """Only the CPU's shuffles keep a layout."""
    return _like(result, x) if x.is_cpu else result.clone(memory_format=torch.contiguous_format)


def _pixel_shuffle(x: Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor < 1 or x.shape[-3] % factor**2:
        return NotImplemented
    *batch, channels, height, width = x.shape
    pieces = x.unflatten(-3, (channels // factor**2, factor, factor)).movedim((-4, -3), (-3, -1))
    shape = *batch, channels // factor**2, height * factor, width * factor
    return _shuffled(pieces.reshape(shape), x)


def _pixel_unshuffle(x: Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor < 1 or x.shape[-2] % factor or x.shape[-1] % factor:
        return NotImplemented
    if not all(x.shape):  # On the CPU, PyTorch then keeps the shape as it is.
        return NotImplemented
    *outer, height, width = x.shape
    pieces = x.reshape(*outer, height // factor, factor, width // factor, factor)
    return _shuffled(pieces.movedim((-3, -1), (-4, -3)).flatten(-5, -3), x)


def _channel_shuffle(x: Tensor, groups: Any) -> Any:
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups:
        return NotImplemented
    pieces = x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2)
    return _shuffled(pieces.flatten(1, 2), x)


def _resampled(op: Op, x: Tensor, size: Sequence[Any] | None, *rest: Any) -> Any:
    """`F.interpolate` as the op that eager PyTorch calls.

    On symbolic sizes it would become indexing, whose gradient is a slow scatter.
    """
    *options, factors = rest
    if bool(size) == bool(factors) or len(size or factors) != x.ndim - 2:
        return NotImplemented
    size = size or [
        n * int(factor) if factor % 1 == 0 else torch.sym_int(n * factor)
        for n, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return op(x, size, *options, *factors or ())


def _nearest(x: Tensor, size: Sequence[Any], *factors: float | None) -> Any:
    if len(factors) != len(size) or any(factor not in _EXACT_FACTORS for factor in factors):
        return NotImplemented
    steps = [int(factor or 0) for factor in factors]
    sizes = [n * step for n, step in zip(x.shape[2:], steps, strict=True)]
    if list(size) != sizes:
        return NotImplemented
    apart = x[(..., *(slice(None), None) * len(steps))]
    copies = apart.expand(-1, -1, *(count for step in steps for count in (-1, step)))
    return _like(copies.reshape(*x.shape[:2], *sizes), x)


def _global_average(x: Tensor, size: Sequence[Any]) -> Any:
    """PyTorch would give the mean other strides in place, whose gradient cannot be followed."""
    if x.ndim != len(size) + 2 or any(count != 1 for count in size) or x.is_contiguous():
        return NotImplemented
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


def _max_pool1d(x: Tensor, *settings: Any) -> Any:
    """PyTorch's own fixes the length."""
    return aten.max_pool1d_with_indices(x, *settings)[0]


def _cumprod_backward(grad: Tensor, x: Tensor, dim: int, out: Tensor) -> Any:
    """On fake tensors PyTorch loops over the row. Nothing after a row's first 0 has a gradient."""
    if not x.ndim or not x.is_floating_point():
        return NotImplemented

    def from_the_end(terms: Tensor) -> Tensor:
        return terms.flip(dim).cumsum(dim).flip(dim)

    zeros = (x == 0).cumsum(dim)
    is_first = (x == 0) & (zeros == 1)
    at_first = from_the_end(grad * torch.where(is_first, 1, x).cumprod(dim))
    return torch.where(zeros == 0, from_the_end(grad * out) / x, torch.where(is_first, at_first, 0))


def _tensordot(a: Tensor, b: Tensor, left: Sequence[int], right: Sequence[int]) -> Any:
    if not (
        a.ndim and b.ndim and len(left) == len(right) and a.ndim + b.ndim <= len(ascii_letters)
    ):
        return NotImplemented
    first, second = ascii_letters[: a.ndim], list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for one, other in zip(left, right, strict=True):
        if a.shape[one] != b.shape[other]:
            return NotImplemented
        second[other] = first[one]
    kept = [k for k in (*first, *second) if (k in first) != (k in second)]
    # A dimension may be named twice. With none left, it is a dot product under autocast too.
    if not kept or len(kept) != a.ndim + b.ndim - 2 * len(left):
        return NotImplemented
    return torch.einsum(f"{first},{''.join(second)}->{''.join(kept)}", a, b).contiguous()


def _inner(a: Tensor, b: Tensor) -> Any:
    return _tensordot(a, b, [-1], [-1])


def _whole(*args: Any) -> Any:
    return NotImplemented


_NEAREST = [
    getattr(aten, f"{kind}{rank}d")
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
_SMOOTH = [
    getattr(aten, f"upsample_{kind}")
    for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
]

RESTATED: dict[Op, Callable[..., Any]] = {
    aten.pixel_shuffle.default: _pixel_shuffle,
    aten.pixel_unshuffle.default: _pixel_unshuffle,
    aten.channel_shuffle.default: _channel_shuffle,
    **{op.vec: functools.partial(_resampled, op.default) for op in _NEAREST + _SMOOTH},
    **{op.default: _nearest for op in _NEAREST},
    aten.tensordot.default: _tensordot,
    aten.inner.default: _inner,
    **CELLS,
}

RESTATED_FOR_AUTOGRAD: dict[Op, Callable[..., Any]] = {
    **RESTATED,
    **{op.default: _whole for op in _SMOOTH},
    aten.adaptive_avg_pool2d.default: _global_average,
    aten.adaptive_avg_pool3d.default: _global_average,
    aten.max_pool1d.default: _max_pool1d,
    aten.cumprod_backward.default: _cumprod_backward,
}
