"""The order in which the interpreter runs programs, and a limit on how much it does."""

import contextlib
import ctypes
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np

Order = Literal["forward", "reversed", "concurrent", "ends"]
"""A GPU may run programs in any order, or at once. "ends" runs only the corners of the grid."""


class OverBudget(BaseException):
    """Not an Exception, so that a candidate's own `except` cannot take it for a kernel's error."""


@dataclasses.dataclass
class Schedule:
    order: Order = "forward"
    budget: float = math.inf
    spent: int = 0
    """Programs, loop steps and memory accesses: unlike seconds, the same on every machine."""
    publish: Callable[[], None] | None = None
    deadline: float = math.inf
    """In CPU time, which a busy machine does not stretch."""


_schedules = [Schedule()]


@contextlib.contextmanager
def scheduled(
    order: Order = "forward", budget: float = math.inf, seconds: float = math.inf
) -> Iterator[Schedule]:
    _schedules.append(Schedule(order, budget, deadline=time.process_time() + seconds))
    try:
        yield _schedules[-1]
    finally:
        _schedules.pop()


def spend(steps: int = 1) -> None:
    schedule = _schedules[-1]
    schedule.spent += steps
    if schedule.spent > schedule.budget or time.process_time() > schedule.deadline:
        raise OverBudget


def synchronize() -> None:
    """Call before an atomic: it may be a lock, after which other programs' stores must show."""
    if publish := _schedules[-1].publish:
        publish()


def programs(grid: tuple[int, ...], memory: Iterable[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    """The programs of a launch, whose tensors lie in the address ranges `memory`."""
    schedule = _schedules[-1]
    if schedule.order == "ends":
        yield from itertools.product(*(sorted({0, size - 1}) if size else () for size in grid))
        return
    count = math.prod(grid)
    spend(count)
    step = -1 if schedule.order == "reversed" else 1
    every = itertools.product(*(range(size)[::step] for size in grid))
    if schedule.order == "concurrent" and count > 1:
        yield from _at_once(every, [_bytes(*span) for span in set(memory)], schedule)
        return
    before = schedule.spent
    for done, program in enumerate(every, 1):
        yield program
        # Give up early where the first programs show that the rest cannot fit.
        if done == 8 and before + (schedule.spent - before) * count / done > schedule.budget:
            raise OverBudget


def _bytes(start: int, stop: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * (stop - start)).from_address(start))


def _at_once(
    every: Iterator[tuple[int, ...]], storages: list[np.ndarray], schedule: Schedule
) -> Iterator[tuple[int, ...]]:
    """No program sees another's stores. A GPU may do this, so a wrong result is a real race."""
    states = [(now, now.copy(), now.copy()) for now in storages]

    def publish() -> None:
        schedule.publish = None
        for now, first, last in states:
            np.copyto(now, last, where=now == first)

    schedule.publish = publish
    try:
        for program in every:
            yield program
            for now, first, last in states if schedule.publish is not None else ():
                np.copyto(last, now, where=now != first)
                np.copyto(now, first)
        synchronize()
    finally:
        schedule.publish = None
