"""Port a file in a worker. Nothing here imports torch."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from tritonize.compat.torch_imports import FOR_META_TENSORS
from tritonize.errors import InputError
from tritonize.problem.errors import shown
from tritonize.problem.spec import ProblemSpec
from tritonize.records.porting import Porting
from tritonize.targets import Target
from tritonize.worker import Worker, WorkerError
from tritonize.worker.gpu import NO_GPU

Progress = Callable[[str], None]

_JOBS = "tritonize.port.jobs"


def _silent(step: str) -> None:
    pass


class Porter:
    """Starts its worker at once, and ports any number of files later, one at a time."""

    def __init__(self, env: Mapping[str, str] | None = None, isolate: bool = True) -> None:
        env = {**(env or {}), **NO_GPU, "TRITON_INTERPRET": "0"} if isolate else env
        self._worker = Worker(env, isolate)
        if isolate:
            self._worker.preload(_JOBS, *FOR_META_TENSORS)
            self._worker.submit(f"{_JOBS}:warm_up")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    def port(
        self,
        spec: ProblemSpec | Sequence[ProblemSpec],
        targets: Sequence[Target],
        *,
        search: bool = True,
        progress: Progress = _silent,
    ) -> Porting:
        """Several specs are one file at several sizes. Bad input raises InputError."""
        specs = [spec] if isinstance(spec, ProblemSpec) else list(spec)
        if not specs or not targets:
            raise InputError("Give at least one size and one target to port to.")
        started = time.monotonic()
        progress(f"Compiling for {', '.join(target.name for target in targets)}")
        try:
            porting: Porting = self._worker.call(
                f"{_JOBS}:port_file", specs, list(targets), search, self._worker.isolate
            )
        except WorkerError as error:
            if error.kind == "exception":
                raise
            raise InputError(f"{shown(specs[0].path or '')}: {error.cause}.") from error
        return porting.model_copy(update={"seconds": time.monotonic() - started})


def port(
    spec: ProblemSpec | Sequence[ProblemSpec],
    targets: Sequence[Target],
    *,
    progress: Progress = _silent,
    isolate: bool = True,
    search: bool = True,
) -> Porting:
    """Compile the launches for each target. `search` finds what would fit in a misfit's place."""
    with Porter(isolate=isolate) as porter:
        return porter.port(spec, targets, search=search, progress=progress)
