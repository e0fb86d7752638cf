"""Readers, chosen by content. Each has `recognises(opened)` and `read(opened)`."""

import importlib
from pathlib import Path
from types import ModuleType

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
_ARCHIVES = {b"PK\3\4": "zip", b"\xfd7zXZ": "xz", b"BZh": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}


def read_profile(path: Path, progress: Progress = lambda step, share: None) -> Profile:
    """Raises InputError for a file that is cut short, foreign or past a limit."""
    return read_opened(Opened(path, progress))


def read_opened(opened: Opened) -> Profile:
    reader = reader_of(opened)
    if reader is None:
        raise opened.refusal(_foreign(opened))
    profile: Profile = reader.read(opened)
    profile.file = opened.name
    return profile


def reader_of(opened: Opened) -> ModuleType | None:
    # A gzipped tar file shows its first member's text, which a reader would take for the whole.
    if _archive(opened) == "tar":
        return None
    readers = (importlib.import_module(f"{__name__}.{name}") for name in READERS)
    return next((reader for reader in readers if reader.recognises(opened)), None)


def _archive(opened: Opened) -> str | None:
    if opened.head[257:263] in (b"ustar\0", b"ustar "):
        return "tar"
    return next((kind for mark, kind in _ARCHIVES.items() if opened.head.startswith(mark)), None)


def _foreign(opened: Opened) -> str:
    if not opened.head_text.strip():
        return "the file is empty."
    if kind := _archive(opened):
        return f"this is a {kind} archive. Unpack it first: doctor unpacks only gzip."
    return (
        "this is no profile that doctor knows. It reads Nsight Compute, Nsight Systems, PyTorch "
        "profiler traces, `ptxas -v`, `perf stat` and VTune."
    )
