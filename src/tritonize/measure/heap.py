"""Keep freed memory for the next call on the CPU, as PyTorch's allocator does on the GPU.

Whether glibc hands a freed tensor back to Linux depends on what happens to lie beside it. If it
does, each call pays for page faults, and takes several times as long as in another process.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_NEVER = -1
_LARGEST_KEPT = 32 << 20
"""Where glibc's own threshold stops growing. Larger blocks get new pages in any program."""


def keep_freed_memory() -> None:
    """For the rest of this process's life. Settings of the user's own stand."""
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    tuned = "_threshold=" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not (chosen or tuned):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT):
            mallopt(_M_TRIM_THRESHOLD, _NEVER)
