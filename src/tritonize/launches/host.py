"""Tell which tensors a real GPU's code would have left on the CPU, while a GPU is pretended.

There, what is asked for on CUDA is on the CPU too, or has no storage. So the memory is marked
when it is made. A tensor whose making was not seen is taken to be on the GPU.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tritonize.compat.torch_defaults import default_device_setting
from tritonize.compat.torch_modes import is_operator, operands
from tritonize.launches.record import Launch
from tritonize.problem.devices import is_foreign

_marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

_ANSWERS: dict[object, object] = {
    torch.Tensor.device: torch.device("cpu"),
    torch.Tensor.is_cuda: False,
    torch.Tensor.is_cpu: True,
    torch.Tensor.get_device: -1,
}
# A kernel can read pinned memory.
_MOVES_TO_HOST = {torch.Tensor.cpu: True, torch.Tensor.cuda: False, torch.Tensor.pin_memory: False}


class HostTensors(TorchFunctionMode):
    """Enter it last, to see the devices that code names before they are redirected.

    `by_default`: a new tensor with no device is on the CPU. `by_name`: so is one whose device is
    the CPU, which does not hold if CUDA is redirected inside this mode.
    """

    def __init__(self, by_default: bool = True, by_name: bool = True) -> None:
        super().__init__()
        self._by_default, self._by_name = by_default, by_name

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, foreign = dict(kwargs or {}), is_foreign(inspect.currentframe())
        is_getter = getattr(func, "__name__", "") == "__get__"
        asked = getattr(func, "__self__", None) if is_getter else func
        if asked in _ANSWERS and foreign and _on_host(args[0]):
            return _ANSWERS[asked]
        result = func(*args, **kwargs)
        # An operator's body decides for itself where its results go.
        if is_getter or is_operator(func) or not (made := operands(result)):
            return result
        given, named = operands(args, kwargs), _destination(func, args, kwargs)
        if named is not None:
            host = named and foreign and self._by_name
            # A move between real devices would have made a copy.
            if given and result is given[0] and _on_host(result) != host:
                made = [result := result.clone()]
        elif given:
            host = all(map(_on_host, given))
        else:
            host = foreign and self._by_default and default_device_setting() is None
        if host:
            _marked.update(_storages(made))
        return result


def _destination(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | None:
    """Whether the call asks for the CPU's own memory. None if it does not say."""
    if func in _MOVES_TO_HOST:
        return _MOVES_TO_HOST[func]
    if kwargs.get("pin_memory"):
        return False
    device = kwargs.get("device")
    if func in (torch.Tensor.to, torch.Tensor.type_as) and device is None:
        device = args[1] if len(args) > 1 else kwargs.get("other")
    if isinstance(device, torch.Tensor):
        return _on_host(device)
    is_device = isinstance(device, str | int | torch.device)
    return str(device).startswith("cpu") if is_device else None


def _storages(tensors: Sequence[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    return (x.untyped_storage() for x in tensors if x.layout == torch.strided)


def _on_host(tensor: torch.Tensor) -> bool:
    return bool(_marked) and any(storage in _marked for storage in _storages([tensor]))


def take_for_gpu(tensors: Sequence[torch.Tensor]) -> None:
    """For inputs and weights, which a caller moves to the GPU wherever they were made."""
    _marked.difference_update(_storages(tensors))


def host_arguments(launch: Launch) -> list[str]:
    """The parameters that get a CPU tensor. An empty one is a null pointer, which Triton takes."""

    def tensors(value: object) -> list[torch.Tensor]:
        return operands(getattr(value, "base", value))  # as of a tensor descriptor

    return [
        name
        for name, value in launch.arguments.items()
        if any(_on_host(x) and x.numel() for x in tensors(value))
    ]
