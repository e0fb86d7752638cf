"""A reference, and candidates that cause or detect noise on the CPU."""

import ctypes
import os
import resource

import torch

_BLOCK = 24 << 20
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def reference(x):
    return x + 1


def get_inputs():
    return [torch.randn(256, 512)]


def shares_one_core(x):
    core = {min(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    return reference(x)


def _faults_of_three_blocks():
    """Together they are more than glibc keeps of its own accord."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    blocks = [ctypes.c_void_p(_libc.malloc(_BLOCK)) for _ in range(3)]
    for block in blocks:
        ctypes.memset(block, 1, _BLOCK)
    for block in blocks:
        _libc.free(block)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def wants_old_pages(x):
    if min(_faults_of_three_blocks() for _ in range(3)) > 10:
        raise MemoryError("new pages")
    return reference(x)
