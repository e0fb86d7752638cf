"""Poison new memory and fence it, so that what a kernel leaves unwritten or oversteps shows."""

from dataclasses import dataclass
from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.problem.pickling import is_dense
from tritonize.verify.calls import bits, inexact, spelled

_BAND = 4096
"""Bytes on each side. A multiple of every alignment that the allocator gives."""
_NAN, _NONSENSE = 0xFFF5 - 0x10000, 0x5B5B
"""Repeated, the first is a NaN in every float type; the second an unlikely integer, and no bool."""

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FILLED = {"zeros", "ones", "full"}
FILLED |= {form for name in FILLED for form in (f"{name}_like", f"new_{name}")}
_CHORES = {"fill", "zero", "_local_scalar_dense", "_unsafe_view", "record_stream", "resize", "set"}


def poison(size: int, like: torch.Tensor) -> torch.Tensor:
    word = _NAN if inexact(like) else _NONSENSE
    return torch.full(((size + 1) // 2,), word, dtype=torch.int16, device=like.device).view(
        torch.uint8
    )


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def poisoned(values: torch.Tensor) -> torch.Tensor:
    """Which elements hold the poison."""
    if values.itemsize == 1 and values.dtype != torch.bool:
        return torch.zeros_like(values, dtype=torch.bool)  # Any byte may be a real value.
    return bits(values) == bits(poison(8, values).view(values.dtype))[0]


@dataclass
class _Fence:
    what: str
    memory: torch.Tensor
    size: int
    like: torch.Tensor


class Guards:
    def __init__(self) -> None:
        self._fences: list[_Fence] = []
        self._moved: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fenced copy of an input. Views of one storage remain so."""
        if not is_dense(tensor) or not tensor.untyped_storage().nbytes():
            return tensor
        old = tensor.untyped_storage()
        if old not in self._moved:
            self._moved[old] = self._fenced(tensor, "an input", keep=True)
        return on_storage(self._moved[old], tensor)

    def forget_originals(self) -> None:
        self._moved.clear()

    def allocated(self, tensor: torch.Tensor, keep: bool) -> torch.Tensor:
        if not is_dense(tensor) or not tensor.numel() or tensor.is_meta:
            return tensor
        return on_storage(self._fenced(tensor, "a new tensor", keep), tensor)

    def _fenced(self, tensor: torch.Tensor, role: str, keep: bool) -> torch.UntypedStorage:
        size = tensor.untyped_storage().nbytes()
        memory = poison(size + 2 * _BAND, tensor)
        if keep:
            memory[_BAND : _BAND + size] = storage_bytes(tensor)
        what = f"{role}, {spelled(tensor.dtype, tensor.shape)}"
        self._fences.append(_Fence(what, memory, size, tensor.new_empty(0)))
        # A storage of its own, so that the tensor's offset is as the code expects.
        return memory.untyped_storage()[_BAND : _BAND + size]

    def breach(self) -> str | None:
        """Where a kernel wrote outside a tensor, if one did."""
        for fence in self._fences:
            clean = poison(_BAND + 2, fence.like)
            odd = fence.size % 2
            after = fence.memory[_BAND + fence.size :][:_BAND] != clean[odd : odd + _BAND]
            before = (fence.memory[:_BAND] != clean[:_BAND]).flip(0)
            for side, damage in (("past the end", after), ("before the start", before)):
                if damage.any():
                    reach = int(damage.nonzero().max()) // fence.like.itemsize + 1
                    return f"A kernel wrote up to {reach} elements {side} of {fence.what}."
        return None


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def gaps(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The bytes of these tensors' storages that belong to none of them."""
    outside: dict[torch.UntypedStorage, tuple[torch.Tensor, torch.Tensor]] = {}
    for tensor in filter(is_dense, tensors):
        memory, width = storage_bytes(tensor), tensor.itemsize
        _, mask = outside.setdefault(
            tensor.untyped_storage(), (memory, torch.ones_like(memory, dtype=torch.bool))
        )
        if tensor.numel():
            strides = (*(stride * width for stride in tensor.stride()), 1)
            mask.as_strided((*tensor.shape, width), strides, tensor.storage_offset() * width).fill_(
                False
            )
    return [memory[mask] for memory, mask in outside.values()]


class Watch(OpMode):
    """Guards what the candidate allocates, and lists the work that it leaves to PyTorch."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self.guards = guards
        self.ops: dict[str, None] = {}

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), op_name(op)
        if name in UNINITIALISED | FILLED:
            return result if "out" in kwargs else self.guards.allocated(result, keep=name in FILLED)
        made = operands(result)
        # Drawing a seed is a chore too.
        seed = torch.Tag.nondeterministic_seeded in op.tags and all(t.numel() <= 2 for t in made)
        if made and not (op.is_view or name in _CHORES or seed):
            self.ops[name] = None
        return result
