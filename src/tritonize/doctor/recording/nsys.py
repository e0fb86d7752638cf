"""Record a timeline with Nsight Systems."""

from pathlib import Path

from tritonize.doctor.recording.running import (
    Ending,
    Recorded,
    Say,
    must_finish,
    run_command,
    skip_seconds,
)
from tritonize.errors import TritonizeError

SECONDS = 30
_WRITING_SECONDS = 300.0


def record_nsys(nsys: str, command: list[str], folder: Path, say: Say) -> Recorded:
    skip = round(skip_seconds())
    say(f"Recording with Nsight Systems, for {SECONDS} s at most.")
    stem, export = folder.absolute() / "nsys", folder / "nsys.sqlite"
    export.unlink(missing_ok=True)
    finish = must_finish()
    options = [
        *("--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--wait=primary"),
        *(f"--delay={skip}", f"--duration={0 if finish else SECONDS}", "--kill=sigterm"),
        *("--export=sqlite", "--force-overwrite=true", f"--output={stem}".replace("%", "%%")),
    ]
    ending = run_command([nsys, "profile", *options, *command], {}, grace=_WRITING_SECONDS)
    # nsys passes on the status of the signal with which it ended the program.
    if not finish and ending.status in (143, -15) and ending.seconds > skip + SECONDS:
        ending = Ending(ending.status, skip + SECONDS, stopped=True)
    if ending.failed:
        raise TritonizeError(f"{ending.sentence()} It ran under nsys.")
    if not export.exists():
        raise TritonizeError("nsys wrote no report. Its own message is above.")
    since = f"{skip} s on" if skip else "its start, first calls included"
    note = f"The program was recorded with Nsight Systems from {since}."
    return Recorded([export], [note, *ending.notes()])
