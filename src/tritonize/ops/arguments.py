"""Checks that every op makes. They raise the kind of exception that PyTorch's function would."""

from collections.abc import Collection

import torch
from torch.autograd import forward_ad

from tritonize.compat.torch_forward_ad import in_dual_level
from tritonize.runtime.checks import INTERPRETED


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


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _either(options: Collection[object]) -> str:
    return " or ".join(map(str, options))
