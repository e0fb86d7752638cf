"""Carry an observation from the candidate's process to the judge's, large or small."""

import dataclasses
import os
import pickle
import tempfile
from dataclasses import dataclass
from typing import Any

import torch

from tritonize.compat.torch_sharing import exported
from tritonize.problem.pickling import dumps
from tritonize.verify.calls import Observation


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
