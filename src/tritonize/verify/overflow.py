"""Look for offsets that wrap past 2^31, without the memory or the time that such sizes take.

The tensors are address space that is never filled, and only the corners of each grid run.
"""

import mmap
from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.launches.interpreter import OutOfBounds, OverBudget, scheduled
from tritonize.verify import calls
from tritonize.verify.candidates import Loaded
from tritonize.verify.guards import FILLED, UNINITIALISED, on_storage
from tritonize.verify.trial import Recipe

_BUDGET = 4000
_MARGIN = 1 << 34
"""Unused addresses before each tensor, where a wrapped offset lands instead of in a neighbour."""
_MAP_NORESERVE = 0x4000
_AFFORDABLE = 1 << 22


class _TooCostly(Exception):
    """PyTorch was about to touch all of a huge tensor."""


def _hollow(like: torch.Tensor) -> torch.Tensor:
    """Zeros with this meta tensor's layout, which take memory only where they are written."""
    size = like.untyped_storage().nbytes()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = torch.frombuffer(mmap.mmap(-1, _MARGIN + size + 1, flags), dtype=torch.uint8)
    return on_storage(memory.untyped_storage()[_MARGIN : _MARGIN + size], like)


class _Hollow(OpMode):
    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op_name(op) in UNINITIALISED | FILLED:
            like = op(*args, **kwargs | {"device": torch.device("meta")})
            return _hollow(like) if like.numel() > _AFFORDABLE else op(*args, **kwargs)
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
        with scheduled("ends", _BUDGET), loaded.problem.running("cpu"), _Hollow():
            call.function(*call.args)
    except (Exception, OverBudget) as error:
        # Whatever else stops it says nothing about offsets.
        return str(error) if isinstance(error.__cause__, OutOfBounds) else None
    return None
