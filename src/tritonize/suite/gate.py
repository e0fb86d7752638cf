"""The tasks on one device prepare side by side, and take turns to be timed."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from tritonize.suite.isolation import Watch


class Gate(Protocol):
    """Gives each task of a device its turns alone. `Pauses` stops the others where they are;
    `Rounds` waits for them, since code that is not ours may hold a lock or watch a clock."""

    def admitted(self, watch: Watch, urgent: bool) -> AbstractContextManager[Watch]:
        """Around a whole task. It yields the watch through which the task asks for turns."""


class Rounds:
    """Work goes in rounds. All tasks run until each has finished or asked to be alone; those that
    asked then have their turns, one after another; then all go on together.

    Nobody goes on between two turns, or the next turn would have to wait for them all over again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._turns: deque[object] = deque()
        """The first is being taken once nothing is running."""
        self._parked = 0
        """Those that wait for the next round: they have had their turn, or are new."""
        self._round = 0

    @contextlib.contextmanager
    def admitted(self, watch: Watch, urgent: bool) -> Iterator[Watch]:
        """No task is more urgent here, and none starts while another waits for its turn."""
        with self._changed:
            self._join()
        try:
            yield replace(watch, alone=self._alone)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """In here, every other task is parked at the gate."""
        ticket = object()
        with self._changed:
            self._running -= 1
            self._turns.append(ticket)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running and self._turns[0] is ticket)
        try:
            yield
        finally:
            with self._changed:
                self._turns.popleft()
                if not self._turns:
                    # Counted in before they wake, so that a quick task cannot get a turn first.
                    self._running, self._parked = self._parked, 0
                    self._round += 1
                self._changed.notify_all()
                self._join()

    def _join(self) -> None:
        if not self._turns:
            self._running += 1
            return
        self._parked += 1
        this_round = self._round
        self._changed.wait_for(lambda: self._round != this_round)
