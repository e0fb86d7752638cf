"""Give one task the machine by stopping the processes of the others, so that nobody waits for a
neighbour to finish compiling."""

import contextlib
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tritonize.suite.isolation import Watch
from tritonize.worker.limits import family_of, parents_now

_DRAIN_SECONDS = 0.02
"""For the kernels that a stopped process had already queued."""
_MOST_SWEEPS = 4
_NICENESS = 4


def can_pause() -> bool:
    return Path("/proc/self/stat").exists()


class Pauses:
    """A `Gate` whose turns come in the order in which they were asked for."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turns: deque[object] = deque()
        self._seats: set[Seat] = set()
        self._timing: Seat | None = None

    @contextlib.contextmanager
    def admitted(self, watch: Watch, urgent: bool) -> Iterator[Watch]:
        seat = Seat(self, urgent)
        yield replace(
            watch, alone=seat.alone, heavy=seat.heavy, holding=seat.holding, paused=seat.paused
        )

    def enter(self, seat: "Seat") -> None:
        with self._changed:
            self._seats.add(seat)
            if self._timing not in (None, seat):
                _stop({seat})

    def leave(self, seat: "Seat") -> None:
        with self._changed:
            self._seats.discard(seat)
            seat.resume()

    @contextlib.contextmanager
    def turn(self, seat: "Seat", alone: bool) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._turns.append(ticket)
            self._changed.wait_for(lambda: self._turns[0] is ticket)
        try:
            if alone:
                with self._changed:
                    self._timing, others = seat, self._seats - {seat}
                    _stop(others)
                time.sleep(_DRAIN_SECONDS * bool(others))
            yield
        finally:
            with self._changed:
                self._timing = None
                for other in self._seats:
                    other.resume()
                self._turns.popleft()
                self._changed.notify_all()


class Seat:
    """One task's processes."""

    def __init__(self, pauses: Pauses, urgent: bool = False) -> None:
        """One that is `urgent` gets the cores before the others."""
        self._pauses, self._urgent, self._pid = pauses, urgent, 0
        self._stopped: set[int] = set()
        self._clock: tuple[float, float | None] = 0.0, None
        """The seconds of past pauses, and the start of this one."""

    @contextlib.contextmanager
    def holding(self, pid: int) -> Iterator[None]:
        """This process and its descendants may be stopped. On leaving, they run."""
        self._pid = pid
        if not self._urgent:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, pid, os.nice(0) + _NICENESS)
        self._pauses.enter(self)
        try:
            yield
        finally:
            self._pauses.leave(self)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._pauses.turn(self, alone=True)

    def heavy(self) -> contextlib.AbstractContextManager[None]:
        """The others go on, but none is timed or heavy."""
        return self._pauses.turn(self, alone=False)

    def paused(self) -> float:
        """The seconds so far."""
        past, since = self._clock
        return past if since is None else past + time.monotonic() - since

    def stop(self, parents: dict[int, int]) -> bool:
        """Whether any of its processes was still running."""
        self._clock = self.paused(), time.monotonic()
        running = family_of(self._pid, parents) - self._stopped
        self._stopped |= running
        _send(running, signal.SIGSTOP)
        return bool(running)

    def resume(self) -> None:
        _send(self._stopped, signal.SIGCONT)
        self._stopped, self._clock = set(), (self.paused(), None)


def _stop(seats: set[Seat]) -> None:
    """Not the guards, which must end the workers if the suite is killed during a turn."""
    for _ in range(_MOST_SWEEPS * bool(seats)):  # A process may have started another meanwhile.
        parents = parents_now(guards=False)
        if not sum(seat.stop(parents) for seat in seats):
            return


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
