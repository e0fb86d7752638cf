"""Carry an observation from the candidate's process to the judge's, large or small."""

import dataclasses
import os
import pickle
import stat
import tempfile
from dataclasses import dataclass
from typing import Any

import torch

from tritonize.compat.torch_sharing import exported
from tritonize.problem import pickling
from tritonize.problem.pickling import dumps
from tritonize.verify.calls import Observation
from tritonize.worker import distrust


@dataclass(frozen=True)
class _Shared:
    rebuild: Any
    args: tuple[Any, ...]

    def open(self) -> torch.Tensor:
        return self.rebuild(*self.args)


@dataclass(frozen=True)
class _Filed:
    path: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def open(self) -> torch.Tensor:
        count = torch.Size(self.shape).numel()
        return torch.from_file(self.path, size=count, dtype=self.dtype).view(self.shape)


def packed(seen: Observation, large: bool, folder: str, share: bool, keep: list[Any]) -> bytes:
    """A large tensor stays on the GPU, held by `keep`, or else goes to a file in `folder`."""

    def pack(tensor: torch.Tensor) -> Any:
        if not large or not tensor.numel():
            return tensor.cpu().clone()
        if share and tensor.is_cuda:
            # A fenced tensor lies inside an allocation, and only a whole one can be shared.
            keep.append(tensor.clone(memory_format=torch.contiguous_format))
            torch.cuda.synchronize()
            try:
                return _Shared(*exported(keep[-1]))
            except RuntimeError:
                keep.pop()
        descriptor, path = tempfile.mkstemp(dir=folder)
        with os.fdopen(descriptor, "wb") as file:
            for piece in tensor.reshape(-1).split(1 << 24):
                file.write(piece.contiguous().view(torch.uint8).cpu().numpy().data)
        return _Filed(path, tensor.dtype, tuple(tensor.shape))

    values = {name: pack(tensor) for name, tensor in seen.values.items()}
    return dumps(dataclasses.replace(seen, values=values))


def unpacked(data: bytes) -> Observation | None:
    """None where this machine does not let processes share GPU memory."""
    seen = pickle.loads(data)
    for name, value in seen.values.items():
        if isinstance(value, _Shared):
            try:
                seen.values[name] = value.open()
            except RuntimeError:
                return None
        elif isinstance(value, _Filed):
            seen.values[name] = value.open()
            os.unlink(value.path)
    return seen


def unpacked_warily(data: bytes, folder: str) -> Observation:
    """From a sandbox: it may hold only tensors, and name only files that lie in `folder`.

    Raises RefusedError.
    """
    seen = distrust.loads(data, finder=_part_of_observation)
    try:
        values = {
            name: _opened_in(folder, value) if isinstance(value, _Filed) else value
            for name, value in seen.values.items()
        }
        if all(type(x) is torch.Tensor for x in (*values.values(), *seen.samples.values())):
            kinds, aliases = dict(seen.kinds), set(seen.aliases)
            return Observation(kinds, values, aliases, set(seen.counted), dict(seen.samples))
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise distrust.RefusedError(f"it cannot be read ({type(error).__name__})") from None
    raise distrust.RefusedError("it holds something other than tensors")


def _part_of_observation(module: str, name: str) -> Any:
    if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    parts: tuple[Any, ...] = (Observation, _Filed, pickling._storage, pickling._tensor)
    return next((x for x in parts if (x.__module__, x.__name__) == (module, name)), None)


def _opened_in(folder: str, filed: _Filed) -> torch.Tensor:
    path = os.path.join(folder, os.path.basename(filed.path))
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise distrust.RefusedError("it names something other than a file")
        os.unlink(path)
        return _Filed(f"/proc/self/fd/{descriptor}", filed.dtype, filed.shape).open()
    finally:
        os.close(descriptor)
