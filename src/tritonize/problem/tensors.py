"""Find, copy and move the tensors inside arguments and modules."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch

from tritonize.problem.pickling import is_dense

T = TypeVar("T")

HALVES = (torch.bfloat16, torch.float16)
"""The coarser first."""


def map_tensors(value: T, change: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """A copy of nested tuples, lists, dicts and modules, with each tensor changed once.

    A module's bound methods follow it. All other objects are shared, so this works where
    `deepcopy` does not.
    """
    return _mapped(value, change, {})


def _mapped(item: Any, change: Callable[[torch.Tensor], torch.Tensor], done: dict[int, Any]) -> Any:
    """Not a closure: one that calls itself would keep every tensor until cycles are collected."""
    if id(item) in done:
        return done[id(item)]
    visit = functools.partial(_mapped, change=change, done=done)
    if isinstance(item, torch.Tensor):
        done[id(item)] = change(item)
    elif isinstance(item, torch.nn.Module):
        twin = done[id(item)] = object.__new__(type(item))
        vars(twin).update({name: visit(part) for name, part in vars(item).items()})
    elif isinstance(item, MethodType) and isinstance(item.__self__, torch.nn.Module):
        return MethodType(item.__func__, visit(item.__self__))
    elif isinstance(item, dict):
        mapping = done[id(item)] = copy.copy(item)
        for key, part in item.items():
            mapping[key] = visit(part)
    elif type(item) in (list, tuple, set):
        done[id(item)] = type(item)(map(visit, item))
    elif isinstance(item, tuple) and hasattr(item, "_make"):
        done[id(item)] = item._make(map(visit, item))
    return done.get(id(item), item)


def tensors_in(value: object) -> list[torch.Tensor]:
    """The distinct tensors that `map_tensors` reaches, in order."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def pieces(tensor: torch.Tensor, most: int = 1 << 25) -> list[torch.Tensor]:
    """Views that cover it, so that work on a large one needs little memory. Equal shapes are cut
    alike, whatever their strides."""
    if tensor.numel() <= most:
        return [tensor]
    if len(tensor) == 1:
        return pieces(tensor[0], most)
    parts = tensor.split(max(len(tensor) * most // tensor.numel(), 1))
    return [piece for part in parts for piece in pieces(part, most)]


def piecewise(change: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """`change(tensor)`, for an elementwise change that keeps the dtype."""
    if len(parts := pieces(tensor)) == 1:
        return change(tensor)
    result = torch.empty_like(tensor)
    for target, part in zip(pieces(result), parts, strict=True):
        target.copy_(change(part))
    return result


def copied(value: T, device: torch.device | str) -> T:
    """`value` in new memory on `device`, with the same strides, offsets and aliasing."""
    device = torch.device(device)
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if is_dense(tensor):
            old = tensor.untyped_storage()
            if old not in storages:
                memory = torch.empty(old.nbytes(), dtype=torch.uint8, device=device)
                if device.type != "meta":
                    memory.copy_(torch.empty(0, dtype=torch.uint8, device=old.device).set_(old))
                storages[old] = memory.untyped_storage()
            new = torch.empty(0, dtype=tensor.dtype, device=device)
            new.set_(storages[old], tensor.storage_offset(), tensor.shape, tensor.stride())
        else:
            new = tensor.detach().to(device, copy=True)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(new, tensor.requires_grad)
        return new.requires_grad_(tensor.requires_grad)

    return map_tensors(value, copy_tensor)
