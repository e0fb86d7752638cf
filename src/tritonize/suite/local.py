"""Run tasks on this machine: a lane for each device, with several tasks in flight in each."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from tritonize.suite.gate import Gate
from tritonize.suite.isolation import Stopped, Watch
from tritonize.suite.lanes import Lane
from tritonize.suite.task import Result, Task

Perform = Callable[[Task, Lane, Watch], Result]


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
) -> Generator[Result, None, None]:
    """Results as they come, until `deadline` on the monotonic clock. Closing it ends all tasks."""
    # Every lane gets a task before any gets a second.
    most = max(lane.jobs for lane in lanes)
    seats = [lane for seat in range(most) for lane in lanes if seat < lane.jobs]
    shared = min(len(seats), len(tasks)) > 1 and len(seats) > len(lanes)
    crowded = []
    with contextlib.closing(_pass(tasks, seats, perform, listener, timeout, deadline)) as results:
        for result in results:
            if result.crowded and shared:
                listener.step(result.task, "")
                listener.note(f"{result.task.label} ran out of memory, and will run on its own.")
                crowded.append(result.task)
            else:
                yield result
    yield from _pass(crowded, lanes, perform, listener, timeout, deadline)


def _pass(
    tasks: Sequence[Task],
    seats: Sequence[Lane],
    perform: Perform,
    listener: Listener,
    timeout: float,
    deadline: float,
) -> Generator[Result, None, None]:
    """A thread for each seat takes the next task whenever its lane's gate is open."""
    if time.monotonic() >= deadline:
        return
    waiting, stop = deque(tasks), threading.Event()
    gates = {id(lane): Gate() for lane in seats}
    finished: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()

    def take_one(lane: Lane, gate: Gate) -> Result | None:
        with gate.shared():
            try:
                task = waiting.popleft()
            except IndexError:
                return None
            watch = Watch(timeout, gate.alone, lambda step: listener.step(task, step), stop)
            return perform(task, lane, watch)

    def work(lane: Lane) -> None:
        try:
            while not stop.is_set() and (result := take_one(lane, gates[id(lane)])):
                finished.put(result)
        except Stopped:
            pass
        except BaseException as error:
            finished.put(error)

    threads = [threading.Thread(target=work, args=[x], daemon=True) for x in seats[: len(tasks)]]
    for thread in threads:
        thread.start()
    try:
        for _ in tasks:
            left = min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
            try:
                outcome = finished.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(outcome, BaseException):
                raise outcome
            yield outcome
    finally:
        stop.set()
        for thread in threads:
            thread.join()
