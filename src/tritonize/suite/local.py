"""Run tasks on this machine: a lane for each device, with several tasks in flight in each."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Protocol

from tritonize.suite.admission import Admission, Need, Ticket, needs_of
from tritonize.suite.gate import Gate, Rounds
from tritonize.suite.isolation import Stopped, Watch
from tritonize.suite.lanes import Lane
from tritonize.suite.pauses import Pauses
from tritonize.suite.task import Result, Task
from tritonize.worker.futures import naps
from tritonize.worker.limits import machine_memory
from tritonize.worker.turns import SPARE_BYTES

Perform = Callable[[Task, Lane, Watch], Result]

_USABLE = 0.95
_BORROWED = 10 << 30
"""What the one task that is being checked at its real size may take beyond its own share. The
others need all of theirs only for moments."""


class Listener(Protocol):
    """Any thread may call these."""

    def step(self, task: Task, step: str) -> None: ...

    def note(self, text: str) -> None: ...


def run_locally(
    tasks: Sequence[Task],
    lanes: Sequence[Lane],
    perform: Perform,
    listener: Listener,
    timeout: float,
    deadline: float,
    pausing: bool = False,
) -> Generator[Result, None, None]:
    """Results as they come, until `deadline` on the monotonic clock. Closing it ends all tasks.

    With `pausing`, a task's turn stops the others where they are, and does not wait for a round.
    """
    # Every lane gets a task before any gets a second.
    most = max(lane.jobs for lane in lanes)
    seats = [lane for seat in range(most) for lane in lanes if seat < lane.jobs]
    shared = min(len(seats), len(tasks)) > 1 and len(seats) > len(lanes)
    crowded, needs = [], {}
    if shared and all(lane.bytes for lane in lanes):
        needs = needs_of(tasks, lambda: time.monotonic() < deadline)
    one_pass = functools.partial(_pass, perform, listener, timeout, deadline, pausing)
    with contextlib.closing(one_pass(tasks, seats, needs)) as results:
        for result in results:
            if result.crowded and shared:
                listener.step(result.task, "")
                listener.note(f"{result.task.label} ran out of memory, and will run on its own.")
                crowded.append(result.task)
            else:
                yield result
    yield from one_pass(crowded, lanes, {})


def _pass(
    perform: Perform,
    listener: Listener,
    timeout: float,
    deadline: float,
    pausing: bool,
    tasks: Sequence[Task],
    seats: Sequence[Lane],
    needs: dict[str, Need],
) -> Generator[Result, None, None]:
    """A thread for each seat takes the next task that its lane has room for."""
    if time.monotonic() >= deadline:
        return
    admission, stop = Admission(tasks, needs, int(_USABLE * machine_memory())), threading.Event()
    gates: dict[int, Gate] = {id(lane): Pauses() if pausing else Rounds() for lane in seats}
    finished: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()

    def attend(ticket: Ticket, lane: Lane) -> Result:
        task, gate = ticket.task, gates[id(lane)]
        watch = Watch(timeout, progress=lambda step: listener.step(task, step), stop=stop)
        if ticket.need.gpu:
            lane = replace(lane, env={**lane.env, SPARE_BYTES: str(ticket.need.gpu + _BORROWED)})
        with gate.admitted(watch, urgent=ticket.large or not needs) as watch:
            return perform(task, lane, watch)

    def work(lane: Lane) -> None:
        try:
            while ticket := admission.take(id(lane), int(_USABLE * lane.bytes), lane.jobs):
                try:
                    finished.put(attend(ticket, lane))
                finally:
                    admission.give_back(ticket)
        except Stopped:
            pass
        except BaseException as error:
            finished.put(error)

    threads = [threading.Thread(target=work, args=[x], daemon=True) for x in seats[: len(tasks)]]
    for thread in threads:
        thread.start()
    try:
        for _ in tasks:
            for nap in naps(deadline - time.monotonic()):
                with contextlib.suppress(queue.Empty):
                    outcome = finished.get(timeout=nap)
                    break
            else:
                return
            if isinstance(outcome, BaseException):
                raise outcome
            yield outcome
    finally:
        stop.set()
        admission.close()
        for thread in threads:
            thread.join()
