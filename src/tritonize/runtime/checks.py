"""Refuse the arguments that a generated file was not written for."""

from typing import Any

import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret


class AssumptionError(ValueError):
    """The arguments need other kernels. Nothing has run."""


class OverlapError(ValueError):
    """An argument that would be written shares memory with another. Nothing has run."""


def check_tensor(name: str, tensor: Any, dtype: torch.dtype, ndim: int, beside: Any = None) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype:
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} must be a tensor of {dtype}, not {found}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must have rank {ndim}, not {tensor.ndim}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not {tensor.device}")
    if not (tensor.is_cuda or INTERPRETED or tensor.is_meta):
        raise ValueError(f"{name} must be on a GPU, or else set TRITON_INTERPRET=1")


def check_hooks(name: str, layer: torch.nn.Module, expected: int = 0) -> None:
    """The kernels stand in for the layer's call, so a new hook or `forward` would never run."""
    found = len(layer._forward_pre_hooks) + len(layer._forward_hooks) + ("forward" in vars(layer))
    if found + len(layer._backward_pre_hooks) + len(layer._backward_hooks) != expected:
        raise ValueError(f"{name} has gained or lost a hook since this file was generated")


def check_result(tensor: torch.Tensor, shape: tuple, dtype: torch.dtype) -> None:
    """A kernel is about to read what PyTorch returned, and must not read past its end."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"Expected {dtype} {shape} from PyTorch, not {tensor.dtype} {tuple(tensor.shape)}. "
            "Run tritonize optimize again with inputs like these."
        )


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch's fused attention reads 16 bytes at a time, and does not check that it may."""
    start = 0 if torch.compiler.is_compiling() else tensor.storage_offset()
    is_off = any(n * tensor.element_size() % 16 for n in (start, *tensor.stride()[:-1]))
    if is_off or tensor.stride(-1) != 1:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def check_autocast(device: torch.device, dtype: torch.dtype | None) -> None:
    if device.type != "meta":
        enabled = torch.is_autocast_enabled(device.type)
        if (torch.get_autocast_dtype(device.type) if enabled else None) != dtype:
            raise ValueError(f"autocast must be {dtype or 'off'}, as when this file was generated")


def check_writable(name: str, tensor: torch.Tensor, **others: torch.Tensor) -> None:
    """The kernels assume that writing an element changes no other."""
    if any(
        size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} is written to, so it must not be an expanded tensor")
    for other_name, other in others.items():
        if may_overlap(tensor, other):
            raise ValueError(f"{name} is written to, so it must not overlap {other_name}")


def check_apart(names: str, count: int, *tensors: torch.Tensor) -> None:
    """The first `count` tensors are written to. Only those that share a storage are compared."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    if len(set(map(id, storages))) == len(storages):
        return
    sharing: dict[int, list[int]] = {}
    for k, storage in enumerate(storages):
        for j in sharing.setdefault(id(storage), []):
            if j < count and may_overlap(tensors[j], tensors[k]):
                written, other = names.split()[j], names.split()[k]
                raise OverlapError(f"{written} is written to, so it must not overlap {other}")
        sharing[id(storage)].append(k)


def may_overlap(a: Any, b: Any) -> bool:
    if a.untyped_storage() is not b.untyped_storage() or not (a.numel() and b.numel()):
        return False

    def reach(tensor: Any, period: float) -> int:
        steps = [step * tensor.element_size() for step in tensor.stride()]
        spans = [(n - 1) * s for n, s in zip(tensor.shape, steps, strict=True) if s % period]
        return sum(spans) + tensor.element_size()

    # Slices of one tensor interleave, so compare them also within each of its strides.
    gap = b.storage_offset() * b.element_size() - a.storage_offset() * a.element_size()
    return not any(
        reach(a, period) <= gap % period and reach(b, period) <= -gap % period
        for period in [float("inf"), *(step * a.element_size() for step in a.stride() if step)]
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
