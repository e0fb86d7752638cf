"""Compile recorded launches: for a GPU that is not here, or ahead of time for the one that is."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tritonize.collector import without_gc
from tritonize.compat import triton_jit
from tritonize.compat.triton_compiled import stages_of
from tritonize.compat.triton_jit import Specialization
from tritonize.cores import core_count
from tritonize.launches.binary import Binary, binary_of, misfits_of
from tritonize.launches.record import Launch
from tritonize.targets import Target

T = TypeVar("T")


@dataclass(frozen=True)
class Compiled:
    """A launch compiled for one target."""

    name: str
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    error: str | None = None
    """Why it did not compile."""
    misfits: tuple[str, ...] = ()
    """The target's limits that it exceeds. The compiler enforces none of them."""
    ptx: str = field(default="", repr=False)
    """On AMD targets, the AMDGCN assembly."""
    cubin: bytes = field(default=b"", repr=False)

    @property
    def fits(self) -> bool:
        return self.error is None and not self.misfits


def compile_launches(launches: Sequence[Launch], target: Target) -> list[Compiled]:
    """Compile each launch as `target` would specialise it, in parallel, with no need of a GPU."""
    if triton_jit.interpreting():
        raise RuntimeError("A process that runs Triton's interpreter cannot compile.")
    with triton_jit.targeting(target.backend, target.arch, target.warp_size):
        outcomes = _in_parallel(launches, functools.partial(_compile_and_measure, target))
    results = []
    for launch, outcome in zip(launches, outcomes, strict=True):
        if isinstance(outcome, tuple):
            results.append(_compiled(launch, *outcome, target))
        else:
            results.append(Compiled(launch.name, error=explained(outcome)))
    return results


def precompile(
    launches: Iterable[Launch],
    meanwhile: Callable[[], object] = lambda: None,
    done: set[str] | None = None,
) -> None:
    """Compile for the current GPU in parallel, so that the real launches find the disk cache full.

    A launch that does not compile is passed over: it raises when it is really launched.
    This thread calls `meanwhile`. `done` collects what a later call need not look up again.
    """
    known = set() if done is None else done

    def fill(wanted: Specialization) -> None:
        if (digest := wanted.digest()) not in known:
            triton_jit.build_launcher(wanted.compile())
            known.add(digest)

    if not triton_jit.interpreting():
        _in_parallel(launches, fill, meanwhile)


def _in_parallel(
    launches: Iterable[Launch],
    work: Callable[[Specialization], T],
    meanwhile: Callable[[], object] = lambda: None,
) -> list[T | BaseException | None]:
    """Do `work` once for each distinct specialisation. Gives each launch its result or error.

    Threads scale, because Triton's passes release the GIL and ptxas is a process of its own.
    """
    # A collection inside `ast.parse` can switch threads, and Python 3.11 then raises SystemError.
    with without_gc(), ThreadPoolExecutor(core_count()) as pool:
        submit = functools.cache(lambda wanted: pool.submit(work, wanted))
        pending: list[Any] = []
        for launch in launches:
            try:
                wanted = launch.specialization()
            except Exception as error:
                pending.append(error)
            else:
                pending.append(wanted and submit(wanted))
        meanwhile()
    return [
        (item.exception() or item.result()) if hasattr(item, "result") else item for item in pending
    ]


def _compile_and_measure(target: Target, wanted: Specialization) -> tuple[Any, Binary]:
    kernel = wanted.compile()
    return kernel, binary_of(kernel, target)


def _compiled(launch: Launch, kernel: Any, binary: Binary, target: Target) -> Compiled:
    stages = stages_of(kernel)
    return Compiled(
        launch.name,
        binary.registers,
        binary.spill_bytes,
        binary.shared_bytes,
        misfits=tuple(misfit.detail for misfit in misfits_of(binary, launch.grid, target)),
        ptx=stages.assembly,
        cubin=stages.cubin,
    )


def explained(error: BaseException | None) -> str:
    """An error with its causes: one in a called jit function says what is wrong only at the end."""
    messages = []
    while error is not None:
        messages.append(f"{type(error).__name__}: {error}")
        error = error.__cause__
    return "\n".join(messages)
