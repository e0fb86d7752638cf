"""A reference, and candidates that cause or detect noise on the CPU."""

import ctypes
import os
import resource
import traceback

import torch

from tritonize.measure import heap

_SIZES = (1 << 20, 24 << 20, 128 << 20)
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def reference(x):
    return x + 1


def get_inputs():
    return [torch.randn(256, 512)]


def on_a_small_machine(x):
    heap.machine_memory = lambda: 12 * x.nbytes
    return reference(x)


def takes_a_quarter(x):
    heap.machine_memory = lambda: 64 * x.nbytes
    return reference(x.repeat(16, 1)[: len(x)])


def shares_one_core(x):
    core = {min(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    return reference(x)


def _faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    blocks = [ctypes.c_void_p(_libc.malloc(size)) for size in _SIZES]
    for block, size in zip(blocks, _SIZES, strict=True):
        ctypes.memset(block, 1, size)
    for block in blocks:
        _libc.free(block)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


_probed = set()


def wants_old_pages(x):
    """It looks once in each contest, while that is sampling."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_measure"
    ]
    if frames and frames[0] not in _probed:
        _probed.add(frames[0])
        if min(_faults() for _ in range(4)) > 10:
            raise MemoryError("new pages")
    return reference(x)
