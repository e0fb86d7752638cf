"""Record launches in full: warm-ups, direct calls of compiled kernels, and how to vary each."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tritonize.compat import triton_jit
from tritonize.compat.triton_capture import Call, CompiledStandIn, capturing
from tritonize.compat.triton_jit import Specialization
from tritonize.launches.binary import binary_of
from tritonize.launches.record import Launch, grid_of, launch_of
from tritonize.targets import Target


@dataclass(frozen=True, eq=False)
class Captured:
    launch: Launch
    call: Call
    origin: Call
    """The call before heuristics and a configuration's hook had their say."""

    def specialized(self, target: Target) -> Specialization:
        with triton_jit.targeting(target.backend, target.arch, target.warp_size):
            wanted = triton_jit.specialize(self.launch.kernel, self.call.kwargs, self.call.args)
        assert wanted is not None  # Nothing is ever launched on an absent GPU.
        return wanted

    def changed(self, changes: dict[str, Any]) -> "Captured":
        """The launch with other settings. Heuristics, hooks and a grid function follow them."""
        calls: list[Call] = []
        with capturing(lambda call, origin: calls.append(call)):
            self.origin.snapshot().changed(changes).make()
        call = calls[-1].changed(changes)
        call = replace(call, grid=self.call.grid, has_allocator=self.call.has_allocator)
        return _captured(call, self.origin)


def _captured(call: Call, origin: Call) -> Captured:
    grid = (1,) if call.warmup and call.grid is None else call.grid
    return Captured(launch_of(call.runner, grid, call.args, call.kwargs), call, origin)


@contextlib.contextmanager
def captured_launches(
    target: Target, admit: Callable[[Captured], None] = lambda captured: None
) -> Iterator[list[Captured]]:
    """The list fills with the launches made inside, none of which runs. `admit` may raise."""
    found: list[Captured] = []

    def listener(call: Call, origin: Call) -> _Unloaded:
        captured = _captured(call, origin)
        admit(captured)
        found.append(captured)
        return _Unloaded(found, target)

    with capturing(listener):
        yield found


class _Unloaded(CompiledStandIn):
    """Stands in for the compiled kernel that a launch returns. It compiles only if it is asked."""

    def __init__(self, found: list[Captured], target: Target) -> None:
        self._found, self._captured, self._target = found, found[-1], target

    @functools.cached_property
    def _kernel(self) -> Any:
        return self._captured.specialized(self._target).compile()

    @property
    def n_regs(self) -> int:
        return binary_of(self._kernel, self._target).registers

    @property
    def n_spills(self) -> int:
        return binary_of(self._kernel, self._target).spill_bytes // 4

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name == self.DRIVER_HANDLE and not self._captured.call.warmup):
            raise AttributeError(name)
        return getattr(self._kernel, name)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.run(*grid_of(grid, {}))

    def run(self, x: int, y: int, z: int, *rest: object) -> None:
        first = self._captured
        if first.call.warmup and first in self._found:
            self._found.remove(first)
        call = Call(first.call.runner, first.call.args, first.call.kwargs, (x, y, z))
        self._found.append(_captured(call, first.origin))
