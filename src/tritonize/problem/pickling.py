"""Pickle for another process: functions by value where needed, tensors with strides and aliasing.

Importing this does not import torch.
"""

import contextlib
import inspect
import io
import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """Pickles one value; `code` then lists the code objects that went by value."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer] | None = None) -> None:
        callback = None if buffers is None else buffers.append
        super().__init__(file, protocol=5, buffer_callback=callback)
        self.code: list[CodeType] = []
        self._seen = set(cloudpickle.list_registry_pickle_by_value())
        self._by_value: list[ModuleType] = []

    def dump(self, value: object) -> None:
        try:
            super().dump(value)
        finally:
            for module in self._by_value:
                cloudpickle.unregister_pickle_by_value(module)

    def sources(self) -> dict[str, str]:
        """By file name, the source of the pickled code that no file holds, as from a notebook."""
        sources: dict[str, str] = {}
        for code in self.code:
            if code.co_filename not in sources and not os.path.exists(code.co_filename):
                with contextlib.suppress(OSError):  # `exec` and older REPLs keep no source
                    sources[code.co_filename] = "".join(inspect.findsource(code)[0])
        return sources

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.code.append(value)
            # cloudpickle drops the file's name, which messages and `triton.jit` need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType | type):
            self._consider(value.__module__)
        elif (torch := sys.modules.get("torch")) and (reduced := _reduce_tensor(torch, value)):
            return reduced
        return super().reducer_override(value)

    def _consider(self, name: str) -> None:
        """cloudpickle takes any loaded module for importable, but one loaded by its path is not."""
        if name not in self._seen and name in sys.modules and not importable(name):
            self._by_value.append(sys.modules[name])
            cloudpickle.register_pickle_by_value(sys.modules[name])
        self._seen.add(name)


def dumps(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickle `value`. Given `buffers`, the tensors' memory is appended there, uncopied."""
    file = io.BytesIO()
    Pickler(file, buffers).dump(value)
    return file.getvalue()


def importable(module: str) -> bool:
    """Whether a fresh interpreter with this `sys.path` would find the module."""
    top = module.partition(".")[0]
    if top == "__main__":
        return False
    if top in sys.stdlib_module_names or top in ("torch", "tritonize"):
        return True
    return any(finder.find_spec(top, None) for finder in sys.meta_path)


def _reduce_tensor(torch: ModuleType, value: Any) -> tuple[Any, ...] | None:
    """torch's own pickling copies a storage three times, and once more for each view of it."""
    if type(value) is torch.UntypedStorage:
        if value.device.type == "meta":
            return _storage, (None, value.nbytes(), "meta")
        memory = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value).cpu().numpy()
        return _storage, (pickle.PickleBuffer(memory), value.nbytes(), str(value.device))
    if type(value) is torch.Tensor and is_dense(value):
        layout = (value.storage_offset(), tuple(value.shape), value.stride())
        arguments = (value.untyped_storage(), value.dtype, layout, value.requires_grad)
        return _tensor, arguments
    return None


def is_dense(tensor: Any) -> bool:
    """Whether a storage, an offset, sizes and strides say all there is about the tensor."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == sys.modules["torch"].strided and not special


def _storage(data: Any, size: int, device: str) -> Any:
    import numpy
    import torch

    if data is None:
        return torch.UntypedStorage(size, device="meta")
    if device.startswith("cuda") and not torch.cuda.is_available():
        device = "cpu"
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    memory.numpy()[:] = numpy.frombuffer(data, numpy.uint8)
    return memory.to(device).untyped_storage()


def _tensor(storage: Any, dtype: Any, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    return tensor.requires_grad_(requires_grad)
