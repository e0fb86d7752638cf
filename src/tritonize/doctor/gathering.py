"""From the files, folders and pipes that the user names to one diagnosis."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tritonize.doctor.cpu.rules import RULES as CPU_RULES
from tritonize.doctor.diagnose import diagnose, joined
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers import read_opened, reader_of
from tritonize.doctor.readers.opening import HEAD_BYTES, MAX_STREAMED_BYTES, Opened, Progress
from tritonize.doctor.stored import is_stored, read_stored
from tritonize.errors import InputError
from tritonize.records.diagnosis import Diagnosis, Unmeasured

LARGE_BYTES = 16 << 20
"""A smaller file is read before a progress bar would be of use."""

_WITH_PERF = "tritonize doctor --with perf -- COMMAND"
_USUAL_PACKING = 16
_STANDARD_INPUT = ("-", "/dev/stdin")
_NO_PROFILES = (".py", ".md", ".rst", ".html", ".ipynb")
"""In a folder, these only quote profiles. One that is named is read whatever its suffix."""


def diagnose_files(names: Sequence[str], progress: Progress) -> Diagnosis:
    """Each name is a profile, a folder of profiles, a pipe, or the output of `doctor --json`."""
    large = False

    def watched(step: str, share: float) -> None:
        nonlocal large
        large = True
        progress(step, share)

    profiles: list[Profile] = []
    others: list[Diagnosis] = []
    for name in {os.path.realpath(name): name for name in names}.values():
        if os.path.isdir(name):
            found, notes = _folder(Path(name), watched)
            profiles += found
            others.append(Diagnosis(notes=notes))
            continue
        with _opened(name, watched) as opened:
            if is_stored(opened):
                others.append(read_stored(opened))
            else:
                profiles.append(read_opened(opened))
    if large:
        progress("Looking for what costs time", 0)
    return joined([diagnose(profiles), *others])


def diagnose_recording(paths: Sequence[Path], kept: bool, progress: Progress) -> Diagnosis:
    """Files that are not kept go by their names alone."""
    files = (_file(path, str(path) if kept else path.name, progress) for path in paths)
    profiles = [read_opened(opened) for opened in files]
    found = diagnose(profiles)
    if all(p.timeline and not (p.timeline.work or p.timeline.work_totals) for p in profiles):
        # Our recorders see a GPU's work if there is any, so here only perf can tell more.
        gap = Unmeasured(rules=list(CPU_RULES), subjects=[], command=_WITH_PERF)
        found.not_measured.insert(0, gap)
    return found


def holds_profile(path: Path) -> bool:
    try:
        return path.suffix not in _NO_PROFILES and reader_of(Opened(path)) is not None
    except InputError:
        return False


def _files_in(folder: Path) -> list[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from None
    return [p for p in paths if not p.name.startswith(".") and p.suffix not in _NO_PROFILES]


def _folder(folder: Path, progress: Progress) -> tuple[list[Profile], list[str]]:
    """Its profiles, and notes on the files that were passed over."""
    profiles, refusals, foreign = [], [], []
    for path in _files_in(folder):
        try:
            opened = _file(path, str(path), progress)
            if is_stored(opened) or reader_of(opened) is None:
                foreign.append(os.path.basename(opened.name))
            else:
                profiles.append(read_opened(opened))
        except InputError as refusal:
            refusals.append(refusal)
    if not profiles:
        none = f"{folder} holds no profile that doctor knows. Folders inside it are not searched."
        raise refusals[0] if refusals else InputError(none)
    notes = [f"Passed over {refusal}" for refusal in refusals]
    if foreign:
        more = f" and {len(foreign) - 3:,} more" * (len(foreign) > 3)
        notes.append(f"Passed over, as no profiles: {', '.join(foreign[:3])}{more}.")
    return profiles, notes


def _file(path: Path, name: str, progress: Progress) -> Opened:
    opened = Opened(path, name=name)
    # Reading the head first keeps it out of the bar, and turns an OSError into a refusal.
    if len(opened.head) == HEAD_BYTES:
        with path.open("rb") as file:
            packing = _USUAL_PACKING if file.read(2) == b"\x1f\x8b" else 1
        if path.stat().st_size * packing >= LARGE_BYTES:
            opened.progress = progress
    return opened


@contextlib.contextmanager
def _opened(name: str, progress: Progress) -> Iterator[Opened]:
    # By its real path, since other programs cannot open this one's /dev/fd/3.
    if name not in _STANDARD_INPUT and os.path.isfile(real := os.path.realpath(name)):
        yield _file(Path(real), name, progress)
        return
    shown = "standard input" if name in _STANDARD_INPUT else name
    with tempfile.TemporaryDirectory(prefix="tritonize-") as folder:
        # Readers open a file more than once, and a pipe can be read only once.
        copy = Path(folder, "profile")
        try:
            with _stream(name) as stream, copy.open("wb") as file:
                if stream.isatty():
                    raise InputError(f"{shown} is a terminal. Name a profile, or pipe one in.")
                _spool(stream, file, Opened(copy, name=shown))
        except OSError as error:
            hint = " To record a command, put -- before it." * bool(shutil.which(name))
            raise InputError(f"{shown}: {error.strerror}.{hint}") from None
        yield _file(copy, shown, progress)


def _stream(name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if name in _STANDARD_INPUT and sys.stdin:
        return contextlib.nullcontext(sys.stdin.buffer)
    return open(name, "rb")


def _spool(stream: IO[bytes], file: IO[bytes], opened: Opened) -> None:
    """It stops early if the start is no profile, since a stream may have no end."""
    file.write(stream.read(2 * HEAD_BYTES))
    file.flush()
    if not is_stored(opened) and reader_of(opened) is None:
        return
    while block := stream.read(HEAD_BYTES):
        file.write(block)
        if file.tell() > MAX_STREAMED_BYTES:
            raise opened.refusal(f"it holds over {MAX_STREAMED_BYTES >> 20:,} MiB.")
