"""Watch a GPU for what spoils a measurement. NVML is only read. Nothing here imports torch."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

from tritonize.measure import SUITE_PID
from tritonize.records.measurement import SHARED_GPU
from tritonize.worker.limits import family_of

_POLL_SECONDS = 0.1
# The bits of nvmlClocksEventReasons that slow a busy GPU.
_REASONS = {
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "a power brake",
}


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


@contextlib.contextmanager
def watching(uuid: str | None) -> Iterator[list[str]]:
    """Yields a list, which holds notes on throttling and other processes once the block ends."""
    notes: list[str] = []
    if uuid is None:
        yield notes
        return
    try:
        pynvml.nvmlInit()
        watch = _Watch(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError as error:
        notes.append(f"Throttling and other processes could not be watched (NVML: {error}).")
        yield notes
        return
    watch.start()
    try:
        yield notes
    finally:
        watch.done.set()
        watch.join()
    notes += watch.notes()


class _Watch(threading.Thread):
    def __init__(self, gpu: Any) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._gpu, self._polls = gpu, 0
        self._throttled: Counter[str] = Counter()
        self._slowest: int | None = None
        self._strangers = self._count_strangers()

    def run(self) -> None:
        while not self.done.wait(_POLL_SECONDS):
            with contextlib.suppress(pynvml.NVMLError):
                bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._gpu)
                self._polls += 1
                if reasons := {reason for bit, reason in _REASONS.items() if bits & bit}:
                    self._throttled.update(reasons)
                    clock = pynvml.nvmlDeviceGetClockInfo(self._gpu, pynvml.NVML_CLOCK_SM)
                    self._slowest = min(clock, self._slowest or clock)

    def notes(self) -> Iterator[str]:
        lowest = f", down to {self._slowest:,} MHz" if self._slowest else ""
        for reason, count in self._throttled.items():
            yield f"The GPU was throttled by {reason} in {count} of {self._polls} looks{lowest}."
        if count := max(self._strangers, self._count_strangers()):
            who = "Another process was" if count == 1 else f"{count} other processes were"
            yield f"{who} on the GPU. {SHARED_GPU}"

    def _count_strangers(self) -> int:
        try:
            listed = [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)]
        except pynvml.NVMLError:
            return 0
        family = _family()
        if family & set(listed):
            return len(set(listed) - family)
        # In a container NVML gives the host's process ids, so they can only be counted.
        return max(len(listed) - sum(map(_uses_cuda, family)), 0)


def _family() -> set[int]:
    """This process, or the suite that it works for, with all descendants."""
    return family_of(int(os.environ.get(SUITE_PID, os.getpid())))


def _uses_cuda(pid: int) -> bool:
    try:
        return b"/dev/nvidia-uvm" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
