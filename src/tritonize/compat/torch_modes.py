"""See and change each ATen call that a piece of code makes."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OpMode(TorchDispatchMode):
    """Calls `handle` for each ATen op, also for those inside a custom op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports Dynamo, which takes over a second.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("aten", "prim", "prims", "profiler"):
            return self.handle(func, args, kwargs)
        devices = {tensor.device.type for tensor in operands(args, kwargs)}
        if not devices or "meta" in devices:
            return func(*args, **kwargs)
        key = torch._C.DispatchKey.CUDA if "cuda" in devices else torch._C.DispatchKey.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def operands(args: Any, kwargs: dict[str, Any] | None = None) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    items = [*(args if isinstance(args, list | tuple) else [args]), *(kwargs or {}).values()]
    flat = (part for item in items for part in (item if isinstance(item, list | tuple) else [item]))
    return [part for part in flat if isinstance(part, torch.Tensor)]


def op_name(op: Any) -> str:
    """ "add" for every overload of `add` and `add_`."""
    return op.overloadpacket.__name__.removesuffix("_")


def is_operator(func: object) -> bool:
    """Whether it is one of `torch.ops`."""
    return type(func).__module__ == "torch._ops"


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def has_custom_backward(tensors: list[torch.Tensor]) -> bool:
    """Whether a `torch.autograd.Function` lies in the history of these tensors."""
    seen, nodes = set(), [tensor.grad_fn for tensor in tensors]
    while nodes:
        node = nodes.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return False
