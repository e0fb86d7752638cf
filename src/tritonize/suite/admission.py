"""Which task starts next, so that those in flight fit the GPU's memory and the host's."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonize.errors import TritonizeError
from tritonize.problem.spec import ProblemSpec
from tritonize.suite.task import Task
from tritonize.worker import Worker

_CONTEXTS = 5 << 29
"""Four processes of a task have a CUDA context each, and libraries' workspaces."""
_PROCESSES = 4 << 30
_LARGE_SHARE = 0.72
"""Of a GPU, for the largest tasks. The smallest get the rest, and keep the cores busy."""
_SIZING_SECONDS = 20.0


@dataclass(frozen=True)
class Need:
    """A task's most bytes, in all its processes together."""

    gpu: int = 0
    host: int = 0


UNKNOWN = Need(8 << 30, 6 << 30)


@dataclass(frozen=True)
class Footprint:
    """The bytes of one eager call."""

    inputs: int
    state: int
    results: int
    made: int
    """The most that its results and intermediate values take at once."""
    products: bool
    """Whether it has a matmul or a convolution, whose result our own file may have to store."""
    on_host: int = 0
    """What the example's code insists on building on the CPU."""

    @property
    def need(self) -> Need:
        given, ours = self.inputs + self.state, self.made if self.products else self.results
        peaks = (
            2 * given + self.made + ours,  # The tuner works beside the baselines.
            3 * given + self.results,  # The timer holds its inputs while the runner fences its own.
            6 * self.state,  # Parameters in float64, and nudged.
        )
        return Need(max(peaks) + _CONTEXTS, _PROCESSES + 4 * self.on_host)


def needs_of(tasks: Sequence[Task], go_on: Callable[[], bool]) -> dict[str, Need]:
    """By name. A reference that cannot run on meta tensors is taken for one of middling size."""
    needs = {task.name: UNKNOWN for task in tasks}
    with tempfile.TemporaryDirectory(prefix="tritonize-") as folder, Worker() as worker:
        for index, task in enumerate({task.name: task for task in tasks}.values()):
            if not go_on():
                break
            with contextlib.suppress(TritonizeError):  # The task itself will say what is wrong.
                path = task.reference.on_disk(Path(folder, str(index)))
                spec = ProblemSpec(path, task.function, settings=task.method.settings)
                function = "tritonize.suite.footprint:footprint"
                needs[task.name] = worker.call(function, spec, timeout=_SIZING_SECONDS).need
    return needs


@dataclass(frozen=True, eq=False)
class Ticket:
    task: Task
    device: object
    need: Need
    large: bool
    """Whether it holds memory that others wait for, so that it should get the cores first."""


class Admission:
    """Hands out the tasks: in their order while all fit, and else from both ends by size."""

    def __init__(self, tasks: Sequence[Task], needs: Mapping[str, Need], host_bytes: int) -> None:
        self._waiting = [(task, needs.get(task.name, Need())) for task in tasks]
        self._host_bytes, self._flying = host_bytes, set[Ticket]()
        self._changed = threading.Condition()

    def take(self, device: object, gpu_bytes: int, seats: int) -> Ticket | None:
        """Waits until a task fits this device. None once there are no more."""
        with self._changed:
            while self._waiting:
                if ticket := self._next(device, gpu_bytes, seats):
                    self._waiting.remove((ticket.task, ticket.need))
                    self._flying.add(ticket)
                    self._changed.notify_all()
                    return ticket
                self._changed.wait()
        return None

    def give_back(self, ticket: Ticket) -> None:
        with self._changed:
            self._flying.discard(ticket)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()

    def _next(self, device: object, gpu_bytes: int, seats: int) -> Ticket | None:
        here = [ticket for ticket in self._flying if ticket.device == device]

        def if_it_fits(task: Task, need: Need, large: bool) -> Ticket | None:
            on_gpu = need.gpu + sum(ticket.need.gpu for ticket in here)
            on_host = need.host + sum(ticket.need.host for ticket in self._flying)
            # What fits nowhere still gets its chance, with the device to itself.
            fits = (on_gpu <= gpu_bytes or not here) and (
                on_host <= self._host_bytes or not self._flying
            )
            return Ticket(task, device, need, large) if fits else None

        largest = max(self._waiting, key=lambda pair: pair[1].gpu)
        if largest[1].gpu * seats <= gpu_bytes:
            return if_it_fits(*self._waiting[0], large=False)
        held = sum(ticket.need.gpu for ticket in here if ticket.large)
        if not held or held + largest[1].gpu <= _LARGE_SHARE * gpu_bytes:
            return if_it_fits(*largest, large=True)  # Nothing overtakes it while room is made.
        return if_it_fits(*min(self._waiting, key=lambda pair: pair[1].gpu), large=False)
