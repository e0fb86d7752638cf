"""Checks that every op makes. They raise the kind of exception that PyTorch's function would."""

from collections.abc import Collection

import torch

from tritonize.runtime.checks import INTERPRETED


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
        raise RuntimeError(f"{op}: {name} must be of {_either(dtypes)}, not {tensor.dtype}")
    if ranks and tensor.ndim not in ranks:
        raise RuntimeError(f"{op}: {name} must have rank {_either(ranks)}, not {tensor.ndim}")
    if beside is not None and tensor.device != beside.device:
        raise RuntimeError(f"{op}: {name} must be on {beside.device}, not {tensor.device}")
    if not (tensor.is_cuda or INTERPRETED or tensor.is_meta):
        raise RuntimeError(f"{op}: {name} must be on a GPU, or else set TRITON_INTERPRET=1")


def _either(options: Collection[object]) -> str:
    return " or ".join(map(str, options))
