"""Results to wait for, in waits that Ctrl-C always ends.

Python handles a signal between bytecodes. One that comes just before the main thread goes to
sleep on a lock, or that lands on another thread, wakes nobody. So these waits wake by themselves.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_NAP_SECONDS = 0.2


def naps(seconds: float | None) -> Iterator[float]:
    """Short timeouts, at least one, until `seconds` have passed."""
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while (left := deadline - time.monotonic()) > _NAP_SECONDS:
        yield _NAP_SECONDS
    yield max(left, 0.0)


class Interruptible(Future[T]):
    """It waits on a bare lock: a Future's condition can be interrupted with its lock half taken."""

    def __init__(self) -> None:
        super().__init__()
        self._ended, self._running = False, threading.Lock()
        self._running.acquire()
        self.add_done_callback(Interruptible._end)  # type: ignore[arg-type]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        for nap in naps(timeout):
            if self._ended or self._running.acquire(timeout=nap):
                break
        return super().exception(0)

    def result(self, timeout: float | None = None) -> T:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # Or the exception, through this frame, would hold itself.

    def _end(self) -> None:
        self._ended = True
        self._running.release()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Not an executor: the interpreter would wait at exit for a call that hangs."""
    future: Future[T] = Interruptible()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
