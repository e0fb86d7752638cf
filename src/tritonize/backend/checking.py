"""Compare a compiled stretch with PyTorch's run of it, on the inputs of its first call."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tritonize.backend.rehearsing import Rehearsal
from tritonize.backend.replaying import Replay
from tritonize.errors import TritonizeError

# The error may be this many times PyTorch's own, plus this many roundings.
_FACTOR, _ROUNDINGS = 8, 4
# Without a float64 run, PyTorch's own error is taken to be this many roundings.
_ASSUMED = 16
_DRAWS = 4
# Fewer random elements than this say too little about their distribution.
_LEAST_SAMPLE = 64


class MismatchError(TritonizeError):
    """The kernels and PyTorch disagree."""


def check(function: Callable[..., Any], replay: Replay, rehearse: Rehearsal, random: bool) -> None:
    def eager(*args: Any) -> tuple:
        return replay.run(args)

    ours, theirs = rehearse(function), rehearse(eager)
    spreads = dict.fromkeys(theirs, 0.0)
    for seed in range(1, _DRAWS if random else 1):
        for name, item in rehearse(eager, seed).items():
            if torch.is_tensor(item):
                spreads[name] = max(spreads[name], _distance(item, theirs[name]))
    try:
        with torch.autocast(replay.device.type, enabled=False):
            exact = rehearse(lambda *args: replay.run(args, wide=True), wide=True)
    except Exception:  # an op without float64, or too little memory
        exact = {}
    for name, expected in theirs.items():
        if name not in ours:
            raise MismatchError(f"{name} is missing")
        if fault := _fault(ours[name], expected, exact.get(name), spreads[name]):
            raise MismatchError(f"{name} {fault}")


def _fault(found: Any, expected: Any, exact: Any, spread: float) -> str | None:
    if not torch.is_tensor(expected):
        return None if found == expected else f"is {found}, not {expected}"
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype} {[*found.shape]}, not {expected.dtype} {[*expected.shape]}"
    is_inexact = expected.is_floating_point() or expected.is_complex()
    rounding = torch.finfo(expected.dtype).eps if is_inexact else 0.0
    rounding *= _distance(_wide(expected).nan_to_num(0, 0, 0), expected.new_zeros(()))
    if spread:  # Kernels draw other numbers than PyTorch, so they may differ as two draws do.
        error, allowed = _distance(found, expected), 2 * spread + _FACTOR * _ASSUMED * rounding
        if expected.numel() < _LEAST_SAMPLE and math.isfinite(error):
            return None
        allowed *= 2
    elif exact is not None and math.isfinite(own := _distance(expected, exact)):
        error, allowed = _distance(found, exact), _FACTOR * own + _ROUNDINGS * rounding
    else:
        error, allowed = _distance(found, expected), _FACTOR * _ASSUMED * rounding
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The root mean square of the difference. Infinite if only one has a NaN somewhere."""
    a, b = _wide(a), _wide(b)
    difference = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    value = difference.square().mean().sqrt().item() if difference.numel() else 0.0
    return math.inf if math.isnan(value) else value
