"""Drive a task from a process of its own, since a thread that hangs cannot be ended.

The process imports no torch. When it dies, the guards of its workers end those too.
"""

import contextlib
import ctypes
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tritonize.errors import TritonizeError
from tritonize.measure import SUITE_PID
from tritonize.worker import turns
from tritonize.worker.bytecode import bytecode_environment
from tritonize.worker.errors import as_failure

Alone = Callable[[], AbstractContextManager[Any]]

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from tritonize.suite.isolation import serve; serve(int(sys.argv[1]), sys.argv[2])"
)
_PR_SET_PDEATHSIG = 1


class Stopped(Exception):
    """The suite is ending, and wants no result."""


@dataclass(frozen=True)
class Hooks:
    """What the function that `isolated` calls is given first."""

    folder: Path
    """Its own, and removed however it ends."""
    alone: Alone
    progress: Callable[[str], None]
    spent: Callable[[], float | None] = lambda: None
    """The task's seconds so far, without its waits for other tasks."""


@dataclass(frozen=True)
class Watch:
    """The caller's side of the hooks, and the limits."""

    timeout: float
    """In seconds. Waiting at the gate does not count."""
    alone: Alone = contextlib.nullcontext
    progress: Callable[[str], None] = lambda step: None
    stop: threading.Event = field(default_factory=threading.Event)
    heavy: Alone = contextlib.nullcontext
    holding: Callable[[int], AbstractContextManager[Any]] = contextlib.nullcontext
    """Around the life of the task's process, whose id it is given."""
    paused: Callable[[], float] = lambda: 0.0
    """The seconds for which that has been stopped."""


def isolated(function: str, args: tuple[Any, ...], watch: Watch) -> Any:
    """`function(hooks, *args)`, named as "module:function". Raises TritonizeError or Stopped."""
    if watch.stop.is_set():
        raise Stopped
    ours, theirs = Pipe()
    with (
        contextlib.ExitStack() as turn,  # Ends last: the device is ours until the process is gone.
        tempfile.TemporaryDirectory(prefix="tritonize-", ignore_cleanup_errors=True) as folder,
        ours,
    ):
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), folder, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | bytecode_environment() | {SUITE_PID: str(os.getpid())},
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the suite.
            )
        try:
            ours.send((function, args))
            with watch.holding(process.pid):
                return _attend(ours, turn, watch)
        except (EOFError, OSError):
            status = process.wait()
            how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
            raise TritonizeError(f"The task's process {how}.") from None
        finally:
            process.kill()
            process.communicate()


def _attend(channel: Connection, turn: contextlib.ExitStack, watch: Watch) -> Any:
    def now() -> float:
        return time.monotonic() - watch.paused()

    start, step = now(), "Starting"
    while not watch.stop.is_set():
        if now() - start > watch.timeout:
            raise TritonizeError(f"Timed out after {watch.timeout:g} s, at the step: {step}.")
        if not channel.poll(0.1):
            continue
        kind, value = channel.recv()
        if kind == "result":
            return value
        if kind == "failure":
            raise TritonizeError(value)
        if kind == "step":
            watch.progress(step := value)
            continue
        arrived = now()
        if kind in ("alone", "heavy"):
            turn.enter_context(watch.alone() if kind == "alone" else watch.heavy())
        elif kind == "leave":
            turn.close()
        start += now() - arrived
        channel.send(now() - start)
    raise Stopped


def serve(descriptor: int, folder: str) -> None:
    """The child's side."""
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, or stops a task.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT), 0, 0, 0)
    # Not TMPDIR, which would also move the workers' compiler caches.
    tempfile.tempdir = folder
    channel = Connection(descriptor)

    taken: list[str] = []

    def ask(kind: str) -> float:
        channel.send((kind, None))
        return float(channel.recv())

    @contextlib.contextmanager
    def turn(kind: str) -> Iterator[None]:
        """One within another is already had."""
        if not taken:
            ask(kind)
        taken.append(kind)
        try:
            yield
        finally:
            taken.pop()
            if not taken:
                ask("leave")

    turns.heavy.set(lambda: turn("heavy"))

    with contextlib.suppress(EOFError, ConnectionError):
        function, args = channel.recv()
        hooks = Hooks(
            Path(folder),
            lambda: turn("alone"),
            lambda step: channel.send(("step", step)),
            lambda: ask("spent"),
        )
        try:
            channel.send(("result", pkgutil.resolve_name(function)(hooks, *args)))
        except Exception as error:
            channel.send(("failure", without_folder(str(as_failure(error)), hooks.folder)))


def without_folder(text: str, folder: Path) -> str:
    """The text with files in the subfolders of `folder` named as the user knows them."""
    return re.sub(rf"{re.escape(str(folder))}/[^/\s]+/", "", text)


def _end_with_parent(folder: str) -> None:
    os.read(0, 1)  # Only the parent holds the other end.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
