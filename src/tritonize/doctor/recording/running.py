"""Run the user's command to its end, or until enough is recorded. Nothing of it outlives us."""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritonize.doctor.recording import keeper
from tritonize.errors import InputError

Say = Callable[[str], None]

_STDERR = 2


@dataclass(frozen=True)
class Recorded:
    paths: list[Path]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Ending:
    status: int
    """Minus the number of a signal that it died of."""
    seconds: float
    stopped: bool = False
    """By us, since enough was recorded."""
    interrupted: bool = False
    """With Ctrl-C."""

    @property
    def failed(self) -> bool:
        return bool(self.status) and not (self.stopped or self.interrupted)

    def sentence(self) -> str:
        if self.interrupted:
            return f"The command was interrupted after {self.seconds:.1f} s."
        if self.stopped:
            return f"The command was stopped after {self.seconds:.0f} s, with enough recorded."
        if self.status < 0:
            return f"The command died of signal {-self.status} ({signal.strsignal(-self.status)})."
        hint = f" ({signal.strsignal(self.status - 128)})" if 128 < self.status < 160 else ""
        return f"The command exited with status {self.status}{hint}."

    def notes(self) -> list[str]:
        """Nothing for an ordinary end."""
        if self.failed:
            return [f"{self.sentence()} This is a diagnosis of what ran before that."]
        return [self.sentence()] if self.stopped or self.interrupted else []


def skip_seconds() -> float:
    """How long the user says that start-up takes."""
    skip = os.environ.get("TRITONIZE_RECORD_SKIP") or "0"
    if not skip.replace(".", "", 1).isdecimal():
        raise InputError(f"TRITONIZE_RECORD_SKIP is {skip!r}, and must be a number of seconds.")
    return float(skip)


def must_finish() -> bool:
    return os.environ.get("TRITONIZE_RECORD_FINISH") == "1"


def resolved(command: Sequence[str]) -> list[str]:
    """With the program's full path, which no profiler can take for one of its options."""
    if not command:
        raise InputError("There is no command after `--`. Try `doctor -- python train.py`.")
    program = command[0]
    if path := shutil.which(program):
        return [os.path.abspath(path), *command[1:]]
    if os.path.isfile(program):
        cure = f"python {program}" if program.endswith(".py") else f"./{Path(program).name}"
        raise InputError(f"{program} is not executable, or not on the PATH. Try `-- {cure}`.")
    raise InputError(f"{program}: no such command.")


def run_command(
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    enough: Callable[[float], signal.Signals | None] = lambda seconds: None,
    grace: float = 10.0,
) -> Ending:
    """The command keeps our stdin, and both its streams go to our stderr.

    `enough` takes the seconds so far, and gives the signal to stop it with. After that, or after
    Ctrl-C, it has `grace` seconds to end. A second Ctrl-C ends it at once, and is raised.
    """
    their_orders, orders = os.pipe()
    status, their_status = os.pipe()
    theirs = their_orders, their_status
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", keeper.__file__, *map(str, theirs), *command],
        stdout=_STDERR,
        env={**os.environ, **env},
        pass_fds=theirs,
        start_new_session=True,
    )
    os.close(their_status)
    start, stopped, interrupted = time.monotonic(), False, False

    def ended(seconds: float) -> bool:
        return bool(select.select([status], [], [], seconds)[0])

    try:
        stop = None
        try:
            while not ended(0.1) and not (stop := enough(time.monotonic() - start)):
                pass
            stopped = stop is not None
        except KeyboardInterrupt:
            stop, interrupted = signal.SIGINT, True
        if stop is not None:
            # The program goes before the profiler around it, which can then still write.
            for order, seconds in ((stop, grace), (keeper.CLEAR, 2.0)):
                os.write(orders, bytes([order]))
                if ended(seconds):
                    break
        said = os.read(status, 200).decode(errors="replace") if ended(0) else ""
    finally:
        os.close(orders)
        process.wait()
        os.close(status)
        os.close(their_orders)
    try:
        return Ending(int(said or -signal.SIGKILL), time.monotonic() - start, stopped, interrupted)
    except ValueError:
        raise InputError(f"{command[0]} cannot be started: {said}.") from None
