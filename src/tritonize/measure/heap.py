"""Keep freed memory for the next call on the CPU, as PyTorch's allocator does on the GPU.

Whether glibc hands a freed tensor back to Linux depends on what happens to lie beside it. If it
does, each call pays for page faults, and takes several times as long as in another process.
"""

import ctypes
import os
import platform

from tritonize.worker.limits import machine_memory

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_NEVER = -1
_USUAL_MMAP_MAX, _USUAL_TRIM_THRESHOLD = 65536, 128 << 10
_SETTINGS = ("trim_threshold", "mmap_threshold", "mmap_max")
_ROOM = 8
"""The machine's memory over a call's. Gaps between kept blocks more than double the heap."""


def keep_freed_memory(call_bytes: int) -> list[str]:
    """From now on, if calls of this size leave room. The user's own settings stand.

    Returns a note if memory is not kept.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    chosen = any(f"MALLOC_{name.upper()}_" in os.environ or name in tunables for name in _SETTINGS)
    if platform.libc_ver()[0] != "glibc":
        return []
    if chosen:
        return ["Page faults may be in these times: the environment sets up glibc's heap."]
    libc = ctypes.CDLL(None)
    if _ROOM * call_bytes <= machine_memory():
        # Large blocks too, or they would get old pages only where earlier work had left room.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
        return []
    libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD)
    libc.malloc_trim(ctypes.c_size_t(0))
    return ["Page faults are in these times: there is no room to keep memory between calls."]
