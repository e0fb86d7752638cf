"""Readers, chosen by content. Each has `recognises(opened)` and `read(opened)`."""

import importlib
from pathlib import Path

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.opening import Opened, Progress

# The first that recognises a file reads it, so the surest signs come first.
READERS = (
    "ncu_report",
    "nsys_report",
    "nsys_sqlite",
    "torch_trace",
    "ncu_csv",
    "ncu_text",
    "nsys_stats",
    "vtune",
    "perf_stat",
    "ptxas",
)


def read_profile(path: Path, progress: Progress = lambda step, share: None) -> Profile:
    """Raises InputError for a file that is cut short, foreign or past a limit."""
    opened = Opened(path, progress)
    for name in READERS:
        reader = importlib.import_module(f"{__name__}.{name}")
        if reader.recognises(opened):
            profile: Profile = reader.read(opened)
            profile.file = opened.name
            return profile
    raise opened.refusal(
        "this is no profile that doctor knows. It reads Nsight Compute, Nsight Systems, PyTorch "
        "profiler traces, `ptxas -v`, `perf stat` and VTune."
        if opened.head
        else "the file is empty."
    )
