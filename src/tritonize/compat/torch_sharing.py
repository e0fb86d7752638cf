"""Show a CUDA tensor to another process without copying it."""

import contextlib
import os
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

_counter_files: set[bytes] = set()


def exported(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which give the tensor for as long as this process keeps it."""
    rebuild, args = reduce_tensor(tensor)[:2]
    _counter_files.update(a for a in args if isinstance(a, bytes) and a.startswith(b"/torch_"))
    return rebuild, args


def remove_counter_files() -> None:
    """PyTorch removes these at a normal exit, which a worker does not have."""
    for name in _counter_files:
        with contextlib.suppress(OSError):
            os.unlink(b"/dev/shm" + name)
