"""Look for wrapped offsets and short grids, without the memory or time that large sizes take.

The tensors are address space that is never filled, and only the corners of each grid run.
"""

import mmap
from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.launches.interpreter import OutOfBounds, OverBudget, scheduled
from tritonize.problem.tensors import tensors_in
from tritonize.verify import calls
from tritonize.verify.candidates import Loaded
from tritonize.verify.guards import FILLED, UNINITIALISED, on_storage, poison, poisoned
from tritonize.verify.trees import named_leaves
from tritonize.verify.trial import Recipe

_BUDGET = 4000
_SECONDS = 10.0
"""A loop that only computes, as for random numbers, takes few steps and would pass for a hang."""
_WHOLE_GRID_BUDGET = 15_000
_MARGIN = 1 << 34
"""Unused addresses before each tensor, where a wrapped offset lands instead of in a neighbour."""
_MAP_NORESERVE = 0x4000
_AFFORDABLE = 1 << 22
_MOST_OPS = 10_000
"""A loop on the host over one of the sizes would pass for a hang too."""


class _TooCostly(Exception):
    """PyTorch was about to touch all of a huge tensor, or has run too many ops."""


def _hollow(like: torch.Tensor) -> torch.Tensor:
    """Zeros with this meta tensor's layout, which take memory only where they are written."""
    size = like.untyped_storage().nbytes()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = torch.frombuffer(mmap.mmap(-1, _MARGIN + size + 1, flags), dtype=torch.uint8)
    return on_storage(memory.untyped_storage()[_MARGIN : _MARGIN + size], like)


def _has_last(leaf: Any) -> bool:
    dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta
    return dense and leaf.is_floating_point() and leaf.numel() > 0


def _last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()[(-1,) * tensor.dim()]


class _Hollow(OpMode):
    ops = 0

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.ops += 1
        if self.ops > _MOST_OPS:
            raise _TooCostly
        if op_name(op) in UNINITIALISED | FILLED:
            like = op(*args, **kwargs | {"device": torch.device("meta")})
            made = _hollow(like) if like.numel() > _AFFORDABLE else op(*args, **kwargs)
            if op_name(op) in UNINITIALISED and _has_last(made):
                _last(made).copy_(poison(8, made).view(made.dtype)[0])
            return made
        given = operands(args, kwargs)
        # An op without tensor operands, such as `rand`, may be about to make a huge one.
        sized = given or operands(op(*args, **kwargs | {"device": torch.device("meta")}))
        if not op.is_view and any(tensor.numel() > _AFFORDABLE for tensor in sized):
            raise _TooCostly
        return op(*args, **kwargs)


def wrapped_access(loaded: Loaded, recipe: Recipe) -> str | None:
    """The access that went astray, if the candidate makes one at these sizes."""
    try:
        call = loaded.instead_of(calls.build(loaded.problem, recipe, "meta"), recipe, "meta")
        call = call.mapped(_hollow)
        with scheduled("ends", _BUDGET, _SECONDS), loaded.problem.running("cpu"), _Hollow():
            call.function(*call.args)
    except (Exception, OverBudget) as error:
        # Whatever else stops it says nothing about offsets.
        return str(error) if isinstance(error.__cause__, OutOfBounds) else None
    return None


def unwritten_end(loaded: Loaded, recipe: Recipe) -> str | None:
    """The result whose last element no program stores at these sizes, if that can be shown."""
    name = None
    try:
        meta = loaded.instead_of(calls.build(loaded.problem, recipe, "meta"), recipe, "meta")
        if not all(map(calls.inexact, tensors_in((meta.function, meta.args)))):
            return None  # Indices that are all zero may rightly leave much unwritten.
        # The corners clear most kernels. Only the whole grid convicts: any program may come last.
        for schedule in (scheduled("ends", _BUDGET // 4), scheduled("forward", _WHOLE_GRID_BUDGET)):
            call = meta.mapped(_hollow)
            with schedule, loaded.problem.running("cpu"), _Hollow():
                result = call.function(*call.args)
            leaves = named_leaves(result, "result")
            name = next((n for n, x in leaves if _has_last(x) and poisoned(_last(x))), None)
            if name is None:
                break
    except (Exception, OverBudget):
        return None
    return name
