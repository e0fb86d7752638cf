"""Import a generated file, and have it read tuning from the disk as it meets each kernel."""

import functools
import hashlib
import inspect
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tritonize.backend import store
from tritonize.cache import cache_folder, write_whole
from tritonize.compiler.emit.twins import without_names
from tritonize.problem.files import remember_source
from tritonize.records.generated import Generated
from tritonize.runtime.launcher import size_class


class Loaded:
    def __init__(self, generated: Generated) -> None:
        self.generated, self.module = generated, _imported(generated.source)
        self.function: Callable[..., Any] = getattr(self.module, generated.name)
        for item in vars(self.module).values():
            if isinstance(item, type) and issubclass(item, torch.autograd.Function):
                # Else Dynamo would trace the launches, where `backward()` is in compiled code.
                setattr(item, "backward", staticmethod(torch.compiler.disable(item.backward)))  # noqa: B010
        # An empty tuple catches nothing.
        self.refusal = self.own("AssumptionError", ())
        self.overlap = self.own("OverlapError", ())
        self.table: dict[tuple, dict[str, int]] = self.own("TUNED", {})
        self.keys: dict[tuple, tuple] = {}
        """For each entry that the table may have, its key on the disk."""
        self.launched: set[str] = set()
        if first_launch := self.own("first_launch", None):

            def launch(key: tuple, kernel: Any, plan: Any, *rest: Any) -> None:
                self.launched.add(kernel.__name__)
                self.look_up(kernel, plan, *rest[:2])
                first_launch(key, kernel, plan, *rest)

            setattr(self.module, generated.runtime_names["first_launch"], launch)

    def own(self, name: str, default: Any) -> Any:
        """The file's copy of a definition from `runtime`, if it needs one."""
        return getattr(self.module, self.generated.runtime_names.get(name, name), default)

    def look_up(self, kernel: Any, plan: Any, tensors: tuple, extents: tuple) -> dict[str, int]:
        if not (gpu := gpu_name(tensors[0].device)):
            return {}
        entry = kernel.__name__, gpu, size_class(extents)
        if entry not in self.keys:
            dtypes = [str(tensor.dtype) for tensor in tensors]
            self.keys[entry] = _essence(kernel.fn), plan.__name__, dtypes, *entry[1:]
            if (config := store.read(self.keys[entry])) is not None:
                self.table[entry] = config
        return self.table.get(entry, {})


@functools.cache
def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


@functools.lru_cache(maxsize=1024)
def _essence(function: Callable[..., Any]) -> str:
    return without_names(inspect.getsource(function))


def _imported(source: str) -> ModuleType:
    """The file is there for Triton, profilers and tracebacks. What runs is never read back."""
    name = f"tritonized_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = cache_folder("graphs") / f"{name}.py"
    try:
        write_whole(path, source)
    except OSError:
        path = Path(_scratch().name, path.name)
        write_whole(path, source)
    remember_source(str(path), source)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tritonize-")
