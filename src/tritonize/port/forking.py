"""Do each piece of work in a copy of this process, so that a crash ends only that piece.

LLVM and MLIR abort the process when they give up, and a file may change anything as it is imported.
A fork costs milliseconds, where a new worker would import torch for seconds.
"""

import contextlib
import faulthandler
import fcntl
import os
import pickle
import resource
import selectors
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn, TypeVar

from tritonize.worker.errors import as_failure

T = TypeVar("T")
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Crash:
    cause: str
    """As in "died of signal 6 (Aborted)"."""


@dataclass
class _Child:
    index: int
    pid: int
    output: IO[bytes]
    reply: bytearray = field(default_factory=bytearray)


@dataclass(frozen=True)
class Pool:
    width: int
    fork: bool
    """Without it the work is done here, piece by piece, and a crash is everybody's."""
    _turn: IO[bytes] = field(default_factory=tempfile.TemporaryFile)

    def take_turn(self) -> None:
        """Inside a piece of work: wait until the others that took a turn have ended."""
        seconds = signal.alarm(0) if self.fork else 0
        fcntl.lockf(self._turn, fcntl.LOCK_EX)
        if seconds:
            signal.alarm(seconds)

    def close(self) -> None:
        self._turn.close()

    def map(self, works: Sequence[Callable[[], T]]) -> list[tuple[T | Crash, str]]:
        """What each returned, and the end of what it printed. An exception is raised here."""
        if not self.fork:
            return [(work(), "") for work in works]
        results: dict[int, tuple[Any, str]] = {}
        waiting = list(enumerate(works))[::-1]
        with selectors.DefaultSelector() as running:
            while waiting or running.get_map():
                while waiting and len(running.get_map()) < self.width:
                    pipe, child = _start(*waiting.pop())
                    running.register(pipe, selectors.EVENT_READ, child)
                for key, _ in running.select():
                    if data := os.read(key.fd, 1 << 16):
                        key.data.reply += data
                    else:
                        running.unregister(key.fd)
                        os.close(key.fd)
                        results[key.data.index] = _finish(key.data)
        for value, _ in results.values():
            if isinstance(value, BaseException):
                raise value
        return [results[index] for index in range(len(works))]

    @contextlib.contextmanager
    def limited(self, seconds: int) -> Iterator[None]:
        """Inside a piece of work: end it after this long, even in native code."""
        if self.fork:
            signal.alarm(seconds)
        try:
            yield
        finally:
            if self.fork:
                signal.alarm(0)


def _start(index: int, work: Callable[[], object]) -> tuple[int, _Child]:
    output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by _finish)
    ours, theirs = os.pipe()
    with warnings.catch_warnings():
        # The only other threads are the idle pools of NumPy's BLAS.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _serve(work, theirs, output.fileno())
    os.close(theirs)
    return ours, _Child(index, pid, output)


def _serve(work: Callable[[], object], pipe: int, output: int) -> NoReturn:
    status = 1
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.disable()  # Its dump would bury the compiler's last words.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            value = work()
        except BaseException as error:
            value = as_failure(error)
        with open(pipe, "wb") as reply:
            pickle.dump(value, reply)
        sys.stdout.flush()
        status = 0
    finally:
        os._exit(status)


def _finish(child: _Child) -> tuple[Any, str]:
    status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    with child.output as output:
        output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        printed = output.read().decode(errors="replace")
    if status == 0 and child.reply:
        return pickle.loads(child.reply), printed
    if status >= 0:
        return Crash(f"exited with status {status}"), printed
    causes: dict[int, str] = {
        signal.SIGALRM: "took too long, and was stopped",
        signal.SIGKILL: "was killed, which usually means that the machine ran out of memory",
    }
    died = f"died of signal {-status} ({signal.strsignal(-status)})"
    return Crash(causes.get(-status, died)), printed
