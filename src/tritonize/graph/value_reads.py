"""Stand-ins for where PyTorch's own Python needs a tensor's values, which capture lacks."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from tritonize.compat import fake, torch_modules

_WITH_FAST_PATH = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def stand_ins() -> list[tuple[Any, str, Any]]:
    """As (owner, name, replacement)."""
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [
        fake.NO_VALIDATION,
        torch_modules.NO_MASK_DETECTION,
        (torch.Tensor, "__bool__", _taking_as_valid(torch.Tensor.__bool__)),
        (*torch_modules.BATCH_CHECK, _where_sizes_are_known(getattr(*torch_modules.BATCH_CHECK))),
        *((norm, "forward", _averaging(norm.forward)) for norm in norms),
        *((layer, "forward", _unfused(layer.forward)) for layer in _WITH_FAST_PATH),
    ]


def _taking_as_valid(original: Callable[[torch.Tensor], bool]) -> Callable[[torch.Tensor], bool]:
    """`gaussian_nll_loss` asks whether a variance is negative, only to raise."""

    def truth(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(1).f_code
        return caller is not F.gaussian_nll_loss.__code__ and original(tensor)

    return truth


def _where_sizes_are_known(check: Callable[[Any], None]) -> Callable[[Any], None]:
    """A check that only raises is left out for a size that depends on data."""

    def checked(sizes: Any) -> None:
        with contextlib.suppress(*fake.ValueNeeded):
            check(sizes)

    return checked


def _unfused(original: Callable[..., Any]) -> Callable[..., Any]:
    """In evaluation a layer may be one fused op, which in torch 2.11 needs real tensors."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False):
            return original(*args, **kwargs)

    return forward


def _averaging(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """With `momentum=None` the statistics are the mean over all batches so far."""

    def forward(norm: Any, input: torch.Tensor) -> torch.Tensor:
        if norm.momentum is not None or not norm.training or not norm.track_running_stats:
            return original(norm, input)
        count = norm.num_batches_tracked.add_(1)
        running = norm.running_mean, norm.running_var
        mean, variance = (each.clone() for each in running)
        result = F.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
        with torch.no_grad():
            for old, new in zip(running, (mean, variance), strict=True):
                old.copy_((old * (count - 1) + new) / count)
        return result

    return forward
