"""Count a command's CPU events with `perf stat`."""

import os
import shlex
import signal
from pathlib import Path

from tritonize.doctor.recording.running import Ending, Recorded, must_finish
from tritonize.errors import TritonizeError

SECONDS = 60.0


def under_perf(perf: str, command: list[str], path: Path) -> list[str]:
    """To be run with LC_ALL=C. `-d` adds the caches to whatever this CPU counts by default."""
    path.unlink(missing_ok=True)
    theirs = os.environ.get("LC_ALL")
    locale = "unset LC_ALL" if theirs is None else f"LC_ALL={shlex.quote(theirs)}"
    # The shell gives the program its locale back, and reports a signal, which perf would not.
    shell = ["/bin/sh", "-c", f'{locale}; "$@"; exit $?', "sh"]
    return [perf, "stat", "-d", "-o", str(path), "--", *shell, *command]


def enough(seconds: float) -> signal.Signals | None:
    return signal.SIGINT if seconds > SECONDS and not must_finish() else None


def collect(path: Path, program: str, ending: Ending) -> Recorded:
    if ending.failed:
        raise TritonizeError(ending.sentence())
    text = path.read_text(errors="replace") if path.exists() else ""
    _, found, rest = text.partition("Performance counter stats for '")
    if not found:
        raise TritonizeError("perf counted nothing. Its own message is above.")
    # The title holds our shell and the command's arguments, which may be secret.
    counts = rest.rpartition("':\n")[2]
    path.write_text(f" {found}{Path(program).name}':\n{counts}")
    return Recorded([path], ["The program was counted with `perf stat -d`.", *ending.notes()])
