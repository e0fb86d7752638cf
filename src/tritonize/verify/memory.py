"""Tell a lack of GPU memory from a fault, and give memory back to the other processes."""

import gc
import os
import re

import torch

from tritonize.worker.turns import SPARE_BYTES

_NO_MEMORY = re.compile(r"CUDA.*out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED")
_LITTLE = 1 << 28


def ran_out(error: BaseException | None) -> bool:
    """In PyTorch's allocator, in CUDA or in one of its libraries; or as the cause of this error."""
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    return bool(said) or isinstance(error, torch.OutOfMemoryError) or ran_out(error.__cause__)


def raise_if_ran_out(error: BaseException) -> None:
    if ran_out(error):
        raise torch.OutOfMemoryError(str(error)) from None


def may_take(count: int) -> bool:
    """On a shared GPU, trying and failing would take the others' memory for a moment."""
    return count <= int(os.environ.get(SPARE_BYTES, count))


def give_back(kept: int = 0) -> None:
    """All but about `kept` bytes. Collecting cycles is slow, and seldom needed."""
    if torch.cuda.is_initialized():
        if torch.cuda.memory_allocated() > kept + _LITTLE:
            gc.collect()
        torch.cuda.empty_cache()
