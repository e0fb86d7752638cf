"""The memory of a recorded call: its arguments, a module's state, and what it allocates."""

from collections.abc import Callable
from typing import Any

import torch

from tritonize.errors import InputError
from tritonize.runtime.bundle.manifest import Json
from tritonize.runtime.bundle.signature import ALIGNMENT, SCALARS
from tritonize.runtime.bundle.values import scalar_form, view_form

_ALLOCATOR_ALIGNMENT = 512


class Buffers:
    """Names each meta tensor's memory, and makes up an address for it."""

    def __init__(self, given: dict[str, torch.Tensor], salt: int) -> None:
        """Recordings with different salts see different addresses."""
        self.given, self._salt = given, salt
        self._tensors: dict[str, torch.Tensor] = {}
        self._owners: dict[torch.UntypedStorage, tuple[str, int]] = {}
        self.aliases: list[list[Any]] = []
        """For each argument that shares memory with an earlier one: both, and the gap in bytes."""
        # An empty tensor has no address at run time, so no other may be placed by it.
        for name, tensor in sorted(given.items(), key=lambda item: not item[1].numel()):
            # No more alignment than the loader will check, lest the file choose a path by it.
            self._add(name, tensor, ALIGNMENT)
            first, _ = self._owners[tensor.untyped_storage()]
            if first != name and tensor.numel():
                self.aliases.append([name, first, _start(tensor) - _start(given[first])])

    def allocated(self, tensor: torch.Tensor) -> str:
        name = f"buffer {len(self._tensors) - len(self.given)}"
        self._add(name, tensor, _ALLOCATOR_ALIGNMENT)
        return name

    def _add(self, name: str, tensor: torch.Tensor, alignment: int) -> None:
        self._tensors[name] = tensor
        address = (len(self._tensors) << 40) * (1 + self._salt) + alignment * (1 + 2 * self._salt)
        self._owners.setdefault(tensor.untyped_storage(), (name, address))

    def address(self, tensor: torch.Tensor) -> int:
        _, base = self._owners.get(tensor.untyped_storage(), ("", (1 + self._salt) << 39))
        return base + _start(tensor)

    def view(self, tensor: torch.Tensor, role: str) -> Json:
        """`tensor` as a view of a buffer. `role` names it, should it be of none."""
        owner = self._owners.get(tensor.untyped_storage())
        if owner is None:
            raise InputError(
                f"{role} is a tensor that the call neither was given nor allocated on the GPU, "
                "such as a global or one kept from an earlier call. A bundle holds no data: pass "
                "it as an argument, or make it a buffer of the module."
            )
        sharing = [owner[0], *(name for name, first, _ in self.aliases if first == owner[0])]
        gaps = {name: _start(tensor) - _start(self._tensors[name]) for name in sharing}
        gaps |= {name: 0 for name, given in self.given.items() if given is tensor}
        # Of arguments that share memory, it comes from the last one to start before it.
        name = min(gaps, key=lambda n: (self._tensors[n] is not tensor, gaps[n] < 0, abs(gaps[n])))
        return view_form(tensor, name, gaps[name])

    def result(self, value: Any, role: str = "the result") -> Json:
        """What the loader's `maker` turns back into `value`."""
        if isinstance(value, torch.Tensor):
            if value.is_conj() or value.is_neg():
                raise InputError(f"{role} is a conjugate or negative view, which PyTorch resolves.")
            return self.view(value, role)
        if type(value) in SCALARS:
            return scalar_form(value)
        if isinstance(value, dict) and all(type(key) in SCALARS for key in value):
            items = [self.result(item, f"{role}[{key!r}]") for key, item in value.items()]
            return {"type": "dict", "keys": [scalar_form(key) for key in value], "items": items}
        fields = getattr(value, "__match_args__", None) if isinstance(value, tuple) else None
        if not fields and type(value) not in (tuple, list, torch.Size):
            raise InputError(
                f"{role} is of type {type(value).__name__}. A bundle returns tensors, numbers, "
                "strings and None, and lists, tuples and dicts of them."
            )
        items = [self.result(item, f"{role}[{k}]") for k, item in enumerate(value)]
        kind = type(value).__name__
        if fields:
            return {"type": "namedtuple", "name": kind, "fields": list(fields), "items": items}
        return {"type": kind, "items": items}


def state_of(target: Callable[..., Any]) -> dict[str, torch.Tensor]:
    """A module's parameters, buffers and other tensors, by the names that the loader gives them."""
    if not isinstance(target, torch.nn.Module):
        return {}
    return {
        ".".join(filter(None, ("self", path, name))): value
        for path, part in target.named_modules(remove_duplicate=False)
        for name, value in (
            *part.named_parameters(recurse=False, remove_duplicate=False),
            *part.named_buffers(recurse=False, remove_duplicate=False),
            *vars(part).items(),
        )
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
