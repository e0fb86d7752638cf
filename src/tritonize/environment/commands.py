"""Find a program, and run it under a time limit."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tritonize.worker.limits import without_secrets

_LONGEST_CAUSE = 240
_TOOLKIT = "/usr/local/cuda"
_NSIGHT = Path("/opt/nvidia")
# Where NVIDIA's packages install the profilers, in a folder for each version.
_IN_NSIGHT = {"ncu": "nsight-compute/*/ncu", "nsys": "nsight-systems*/*/bin/nsys"}


@dataclass(frozen=True)
class Ran:
    output: str
    """Both streams."""
    failure: str | None
    """How it ended, unless with status 0."""

    def cause(self) -> str:
        """One line: the first error in the output, or else the last that it says."""
        lines = [line.strip("= \t") for line in self.output.splitlines() if line.strip("= \t")]
        errors = [line for line in lines if "error" in line.lower()]
        said = (errors[:1] or lines[-1:] or [""])[0].removeprefix("ERROR== ")
        return one_line(": ".join(filter(None, [self.failure, said])) or "it printed nothing")


def one_line(text: str) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split()).rstrip(".")
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."


def find_tool(name: str) -> str | None:
    """On the PATH, in the CUDA toolkit, or in the newest of Nsight's own folders."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _TOOLKIT)
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    if name in _IN_NSIGHT:
        folders += sorted((str(x.parent) for x in _NSIGHT.glob(_IN_NSIGHT[name])), reverse=True)
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found and os.path.abspath(found)


def run(*command: str, seconds: float, env: Mapping[str, str] | None = None) -> Ran:
    """The program is told no secrets, so it can print none. Nothing that it started outlives it."""
    # A file, since a pipe stays open for as long as a profiler's daemon lives.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**without_secrets(os.environ), "LC_ALL": "C", **(env or {})},
                process_group=0,
            )
        except OSError as error:
            return Ran("", f"it cannot be started ({error.strerror})")
        try:
            failure = _ending(process.wait(seconds))
        except subprocess.TimeoutExpired:
            failure = f"no answer within {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the driver cannot be killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        output.seek(0)
        return Ran(output.read(1 << 20).decode(errors="replace"), failure)


def _ending(status: int) -> str | None:
    if status < 0:
        return f"it died of signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}" if status else None
