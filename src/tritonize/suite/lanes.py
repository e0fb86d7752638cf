"""This machine's devices, and how many tasks each can have in flight. Found without torch."""

import contextlib
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import pynvml

from tritonize.cores import core_count
from tritonize.records.measurement import Machine
from tritonize.version import __version__
from tritonize.worker.limits import machine_memory

# A task has about four processes, of which about two are busy at a time.
_CORES_A_TASK = 2
_HOST_BYTES_A_TASK = 6 * 2**30
_GPU_BYTES_A_TASK = 8 * 2**30


@dataclass(frozen=True)
class Lane:
    machine: Machine
    env: Mapping[str, str] = field(default_factory=dict)
    """What shows a worker this lane's device and no other."""
    jobs: int = 1
    bytes: int = 0
    """Of its GPU's memory; 0 where there is none, or it is not known."""


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES takes it."""
    name: str
    bytes: int


def local_lanes(device: str, jobs: int | None = None) -> list[Lane]:
    """One for each visible GPU; or else one, which times on the CPU or does not time."""
    gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")) if device == "cuda" else []
    room = min(core_count() // _CORES_A_TASK, machine_memory() // _HOST_BYTES_A_TASK)
    if not gpus:
        return [Lane(without_gpu(device), {}, jobs or max(room, 1))]
    return [
        Lane(
            machine_with(gpu),
            {"CUDA_VISIBLE_DEVICES": gpu.id, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            jobs or max(min(room // len(gpus), gpu.bytes // _GPU_BYTES_A_TASK), 1),
            gpu.bytes,
        )
        for gpu in gpus
    ]


def visible_gpus(visible: str | None) -> list[Gpu]:
    """The GPUs that this value of CUDA_VISIBLE_DEVICES leaves. As in CUDA, a bad entry ends it."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    gpus: list[Gpu] = []
    with contextlib.suppress(pynvml.NVMLError, StopIteration):
        every = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
        for entry in every if visible is None else map(str.strip, visible.split(",")):
            if entry.isdecimal():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(entry))
            elif entry.startswith("MIG-"):
                handle = pynvml.nvmlDeviceGetHandleByUUID(entry)
            else:
                handles = (pynvml.nvmlDeviceGetHandleByIndex(int(index)) for index in every)
                handle = next(
                    one
                    for one in handles
                    if entry.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(one).startswith(entry)
                )
            # A lone GPU keeps the entry that is known to work, as under MIG or in a container.
            lone = len(every) == 1 and entry.isdecimal()
            name = entry if lone else pynvml.nvmlDeviceGetUUID(handle)
            if all(gpu.id != name for gpu in gpus):
                gpus.append(Gpu(name, pynvml.nvmlDeviceGetName(handle), _memory(handle)))
    pynvml.nvmlShutdown()
    return gpus


def machine_with(gpu: Gpu) -> Machine:
    return Machine(device=gpu.name, kind="cuda", versions=_versions())


def without_gpu(device: str) -> Machine:
    if device != "cpu":
        return Machine(device="", kind="none", versions=_versions())
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            name = found[1]
    return Machine(device=name, kind="cpu", threads=_threads(), versions=_versions())


def _memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:  # It shares the host's, or will not say.
        return 0


def _threads() -> int:
    """PyTorch goes by the first of these variables that is set."""
    asked = (os.environ.get(name, "").strip() for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"))
    return next((int(text) for text in asked if text.isdecimal() and int(text)), core_count())


def _versions() -> dict[str, str]:
    versions = {"tritonize": __version__, "python": platform.python_version()}
    for package in ("torch", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
