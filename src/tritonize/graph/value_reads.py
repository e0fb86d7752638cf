"""Stand-ins for where PyTorch's own Python needs a tensor's values, which capture lacks."""

import functools
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import sympy
import torch
import torch.nn.functional as F
from torch import nn

from tritonize.compat import fake, torch_modules
from tritonize.graph.indexing import is_one_integer
from tritonize.graph.symbols import Symbols

_WITH_FAST_PATH = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def stand_ins(symbols: Symbols) -> list[tuple[Any, str, Any]]:
    """As (owner, name, replacement)."""
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [
        fake.NO_VALIDATION,
        torch_modules.NO_MASK_DETECTION,
        (torch.Tensor, "__bool__", _taking_as_valid(torch.Tensor.__bool__)),
        (*torch_modules.BATCH_CHECK, _at_each_call(getattr(*torch_modules.BATCH_CHECK), symbols)),
        (torch, "arange", _reading_bounds(torch.arange, symbols)),
        *((norm, "forward", _averaging(norm.forward)) for norm in norms),
        *((layer, "forward", _unfused(layer.forward)) for layer in _WITH_FAST_PATH),
    ]


def inside_nn_functional() -> bool:
    """Whether any function of `torch.nn.functional` is among the callers."""
    return any(frame.f_globals is vars(F) for frame, _ in traceback.walk_stack(None))


def _reading_bounds(original: Callable[..., Any], symbols: Symbols) -> Callable[..., Any]:
    """As in `arange(lengths.max())`, where PyTorch's own reading would insist on the value."""

    def arange(*given: Any, **options: Any) -> torch.Tensor:
        bounds = [x.item() if is_one_integer(x) else x for x in given]
        is_whole = all(type(x) in (int, torch.SymInt) for x in bounds) and "step" not in options
        if is_whole and len(bounds) in (1, 2) and "end" not in options:
            length = bounds[-1] - sum(bounds[:-1])
            if symbols.unknown_in(length):
                symbols.require(symbols.of(length) >= 0)
                fake.assume(length >= 0)
        return original(*bounds, **options)

    return arange


def _taking_as_valid(original: Callable[[torch.Tensor], bool]) -> Callable[[torch.Tensor], bool]:
    """`gaussian_nll_loss` asks whether a variance is negative, only to raise."""

    def truth(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(1).f_code
        return caller is not F.gaussian_nll_loss.__code__ and original(tensor)

    return truth


def _at_each_call(check: Callable[[Any], None], symbols: Symbols) -> Callable[[Any], None]:
    """A norm's batch may not be one value. If data decides that, the generated file checks it."""

    def checked(sizes: Any) -> None:
        if symbols.unknown_in(count := sizes[0] * math.prod(sizes[2:])):
            symbols.require(sympy.Ne(symbols.of(count), 1))
        else:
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
