"""Record what a call asks of PyTorch, and refuse all but allocations, views, fills and seeds."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from tritonize.compat.torch_every_op import EveryOpMode
from tritonize.compat.torch_modes import is_mutating, op_name, operands
from tritonize.errors import InputError
from tritonize.port.bundle.buffers import Buffers
from tritonize.problem.errors import is_user_file, shown
from tritonize.runtime.bundle.manifest import Json
from tritonize.runtime.bundle.signature import layout_of
from tritonize.runtime.bundle.values import scalar_form

_MOST_SEEDS = 64

_EMPTY = (
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
)
_FILLED: dict[str, Callable[[tuple], Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda args: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda args: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda args: args[-1]),
    "fill": lambda args: args[1],
}
_NO_WORK = ("_unsafe_view", "record_stream")
_READERS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
_UPLOADS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


class TorchWork(EveryOpMode):
    """Meta tensors stand for those on the GPU."""

    def __init__(self, buffers: Buffers, steps: list[Json]) -> None:
        super().__init__()
        self._buffers, self._steps = buffers, steps
        self.refusal: InputError | None = None
        """Kept, in case the file catches it."""

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name, tensors = op_name(op), operands(args, kwargs)
        if op.namespace == "profiler" or name in _NO_WORK:
            return op(*args, **kwargs)
        if op.is_view:
            return self._view(op, op(*args, **kwargs), tensors)
        device = kwargs.get("device")
        if not any(tensor.is_meta for tensor in tensors) and (not device or device.type == "cpu"):
            if torch.Tag.nondeterministic_seeded in op.tags:
                self.refuse_reading(f"draws random numbers on the host with {op.overloadpacket}")
            return op(*args, **kwargs)
        if name == "_local_scalar_dense":
            self.refuse_reading("reads a value from a tensor, as item() does")
        known = name in _EMPTY or name in _FILLED or name == "randint"
        if op.namespace != "aten" or not known or "out" in kwargs or kwargs.get("generator"):
            self.refuse_work(str(op.overloadpacket))
        if name == "fill" and (isinstance(args[1], torch.Tensor) or not is_mutating(op)):
            self.refuse_work(str(op))
        result = op(*args, **kwargs)
        if not is_mutating(op):
            buffer = self._buffers.allocated(result)
            self._steps.append({"op": "allocate", "buffer": buffer, **layout_of(result)})
        view = self._buffers.view(result, f"what {op.overloadpacket} fills")
        if name == "randint":
            if result.numel() > _MOST_SEEDS:
                self.refuse_work(f"{op.overloadpacket}, for more than {_MOST_SEEDS} seeds")
            low, high = (0, *args[:-1])[-2:]
            self._steps.append({"op": "seed", "view": view, "low": low, "high": high})
        elif name in _FILLED:
            value = scalar_form(_FILLED[name](args))
            self._steps.append({"op": "fill", "view": view, "value": value})
        return result

    def _view(self, op: Any, result: Any, sources: Sequence[torch.Tensor]) -> Any:
        """In inference mode `contiguous`, `reshape` and `to` arrive whole, and may copy."""
        if isinstance(result, torch.Tensor) and result.is_meta and result.layout == torch.strided:
            memory = result.untyped_storage()
            dense = [x for x in sources if x.layout == torch.strided]
            if dense and not any(x.untyped_storage() is memory for x in dense):
                self.refuse_work(f"{op.overloadpacket}, which copies here")
        return result

    def refuse_work(self, op: str) -> NoReturn:
        self._refuse(
            f"leaves work to PyTorch: {op}",
            "A bundle replays only allocations, fills, views and Triton launches. Move that work "
            "into a kernel, or out to the caller.",
        )

    def refuse_reading(self, deed: str) -> NoReturn:
        self._refuse(
            deed,
            "A bundle would repeat that one value at every call. Let the kernel load it from a "
            "tensor: a seed may come from torch.randint on the GPU.",
        )

    def _refuse(self, deed: str, advice: str) -> NoReturn:
        frame = [each for each in traceback.extract_stack() if is_user_file(each.filename)][-1:]
        place = "".join(f"{shown(each.filename)}:{each.lineno}: " for each in frame)
        line = "".join(f"    {each.line}\n" for each in frame if each.line)
        self.refusal = self.refusal or InputError(f"{place}the call {deed}.\n{line}{advice}")
        raise self.refusal


class HostView(TorchFunctionMode):
    """What passes between tensors and Python without an ATen op that would tell."""

    def __init__(self, buffers: Buffers, work: TorchWork) -> None:
        super().__init__()
        self._buffers, self._work = buffers, work

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.data_ptr:
            return self._buffers.address(args[0])
        if func in _READERS and _on_gpu(args[0]):
            self._work.refuse_reading(f"reads values from a tensor with {func.__name__}()")
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(type(part) in (int, slice, type(...), type(None)) for part in index):
                args[0][index].fill_(args[2])  # as PyTorch does on a GPU, but not on meta tensors
                return None
        result = func(*args, **(kwargs or {}))
        if func in _UPLOADS and _on_gpu(result) and not any(result is given for given in args):
            self._work.refuse_work(f"torch.{func.__name__}, which copies data to the GPU")
        return result


def _on_gpu(tensor: torch.Tensor) -> bool:
    """Asked from `__torch_function__` itself, a tensor gives the answer that the file hears."""
    return tensor.is_meta
