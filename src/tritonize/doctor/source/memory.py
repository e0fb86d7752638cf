"""A launch's tensors at their real sizes and strides, with addresses but with no memory."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

BUFFER_BITS = 42
"""An address shifted by this is its buffer's number."""
_FIRST = 64
"""Above every real address, which a table of pointers may hold."""


@dataclass(frozen=True)
class Buffer:
    name: str
    size: int
    start: int
    contents: np.ndarray | None


class Memory:
    def __init__(self, unknown: Collection[torch.UntypedStorage] | None) -> None:
        """Tensors on the CPU are read, but for those in `unknown`. With None, none is."""
        self.buffers: dict[int, Buffer] = {}
        self._unknown = unknown
        self._numbers: dict[torch.UntypedStorage, int] = {}

    def address_of(self, name: str, tensor: Any) -> int:
        storage = tensor.untyped_storage()
        if storage not in self._numbers:
            number = self._numbers[storage] = _FIRST + len(self._numbers)
            contents = None
            is_known = self._unknown is not None and storage not in self._unknown
            if is_known and storage.device.type == "cpu":
                contents = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
            # In the middle, so that an address before the start is still this buffer's.
            start = (2 * number + 1) << (BUFFER_BITS - 1)
            self.buffers[number] = Buffer(name, storage.nbytes(), start, contents)
        start = self.buffers[self._numbers[storage]].start
        return start + tensor.storage_offset() * tensor.element_size()

    def read(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
        """None where the values are not known."""
        buffer = self.buffers.get(int(addresses.flat[0]) >> BUFFER_BITS)
        if buffer is None or buffer.contents is None or buffer.size < dtype.itemsize:
            return None
        whole = buffer.contents[: buffer.size - buffer.size % dtype.itemsize].view(dtype)
        return whole.take((addresses - buffer.start) // dtype.itemsize, mode="clip")


def made_up(addresses: np.ndarray, dtype: np.dtype, floating: bool) -> np.ndarray:
    """Values far from zero. Integers rise with the address, as the offsets of rows do."""
    index = addresses // dtype.itemsize % (1 << 24)
    if floating or dtype.itemsize < 4:
        return (index * 37 % 101 + 1).astype(dtype)
    return (3 * index + (1 << 24)).astype(dtype)
