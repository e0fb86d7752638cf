"""One recorded launch, with its parameters laid out in advance."""

import ctypes
import threading
from collections.abc import Callable

from .driver import TENSOR_MAP_BYTES, Gpu, checked
from .manifest import Json


class Launch:
    """Only addresses change from call to call. The kernel is loaded when it is first needed."""

    def __init__(self, gpu: Gpu, step: Json, kernel: Json, image: bytes, slots: dict[str, int]):
        parameters = step["parameters"]
        self._gpu, self._kernel, self._image, self._grid = gpu, kernel, image, step["grid"]
        self._start: Callable[[int], tuple] | None = None
        # The driver reads the parameters with the GIL released, so threads have to take turns.
        self._lock = threading.Lock()
        self._words = (ctypes.c_uint64 * len(parameters))()
        self._table = (ctypes.c_void_p * len(parameters))()
        maps = sum("tensor_map" in parameter for parameter in parameters)
        self._map_memory = ctypes.create_string_buffer((maps + 1) * TENSOR_MAP_BYTES)
        free = -(-ctypes.addressof(self._map_memory) // TENSOR_MAP_BYTES) * TENSOR_MAP_BYTES
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[Callable[[int], None], int, int]] = []
        for k, parameter in enumerate(parameters):
            self._table[k] = ctypes.addressof(self._words) + 8 * k
            if "bytes" in parameter:
                value = bytes.fromhex(parameter["bytes"])
                self._words[k] = int.from_bytes(value, "little")
            elif "tensor_map" in parameter:
                write = gpu.map_writer(parameter["tensor_map"], free)
                self._maps.append((write, slots[parameter["buffer"]], parameter["offset"]))
                self._table[k] = free
                free += TENSOR_MAP_BYTES
            else:
                self._pointers.append((k, slots[parameter["buffer"]], parameter["offset"]))

    def run(self, buffers: list, addresses: list[int]) -> None:
        gpu, words = self._gpu, self._words
        with self._lock:
            if self._start is None:
                table = ctypes.addressof(self._table)
                self._start = gpu.launcher(self._kernel, self._image, self._grid, table)
            for k, slot, offset in self._pointers:
                words[k] = addresses[slot] + offset
            for write, slot, offset in self._maps:
                write(addresses[slot] + offset)
            result = self._start(gpu.stream_of(gpu.index))
        if result[0]:
            checked(f"launch {self._kernel['name']}", result)
