"""Checks that every op makes. They raise the kind of exception that PyTorch's function would."""

from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import forward_ad

from tritonize.compat.torch_forward_ad import in_dual_level
from tritonize.runtime.checks import INTERPRETED

if INTERPRETED:  # As it comes, the interpreter gets bfloat16 wrong, and fails on some loops.
    from tritonize.compat.triton_mending import mend

    mend()


class DtypeError(TypeError, RuntimeError):
    """Which of the two PyTorch raises depends on its version."""


def require_tensor(
    op: str,
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    ranks: Collection[int] = (),
    beside: torch.Tensor | None = None,
    layout: torch.layout = torch.strided,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != layout:
        raise RuntimeError(f"{op}: {name} must have the layout {layout}, not {tensor.layout}")
    if tensor.dtype not in dtypes:
        raise DtypeError(f"{op}: {name} must be of {_either(dtypes)}, not {tensor.dtype}")
    if ranks and tensor.ndim not in ranks:
        raise RuntimeError(f"{op}: {name} must have rank {_either(ranks)}, not {tensor.ndim}")
    if beside is not None and tensor.device != beside.device:
        raise RuntimeError(f"{op}: {name} must be on {beside.device}, not {tensor.device}")
    if not (tensor.is_cuda or INTERPRETED or tensor.is_meta):
        raise RuntimeError(f"{op}: {name} must be on a GPU, or else set TRITON_INTERPRET=1")
    # PyTorch would drop the tangent at a custom operator, and report a derivative of zero.
    if in_dual_level() and layout == torch.strided and _has_tangent(tensor):
        raise NotImplementedError(f"{op}: {name} has a tangent, but there is no forward-mode AD")


def autocast(*tensors: Any) -> list[Any]:
    """As PyTorch casts the operands of a matrix product. What is no tensor is refused later."""

    def cast(x: Any) -> Any:
        eligible = isinstance(x, torch.Tensor) and x.is_floating_point() and not x.is_meta
        if eligible and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x

    return [cast(x) for x in tensors]


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _either(options: Collection[object]) -> str:
    return " or ".join(map(str, options))
