"""Tune the compiler's files, and time them against each other. Nothing here imports torch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tritonize.errors import TritonizeError
from tritonize.measure.referee import Alone
from tritonize.problem.spec import ProblemSpec
from tritonize.search.fitting import first_line
from tritonize.search.routes import Entrant
from tritonize.worker import Worker, WorkerError
from tritonize.worker.remote import Remote

_TRACK = "tritonize.search.track:Track"
_WORTH_TUNING = 1.6
"""A file's time with its defaults over the best, beyond which tuning would not make it win."""
_STEP_SECONDS = 600.0


class _Restart(Exception):
    """A step failed, and the worker may be gone with all that it held."""


class Race:
    """It has the device to itself once: compiling and first calls all come before that."""

    def __init__(
        self, spec: ProblemSpec, bench: Worker, settle: Callable[[], None], alone: Alone
    ) -> None:
        """`settle` waits for whatever else would disturb the timing."""
        self._spec, self._settle, self._alone = spec, settle, alone
        self._track = Remote(bench, _TRACK)
        self._ahead = True
        self.failure = ""
        """What stopped a race, if it was no one file's fault."""

    def close(self) -> None:
        self._track.close()

    def run(self, files: Mapping[Entrant, Path]) -> None:
        """Give each entrant its times and its table, or its error. One alone is only tuned."""
        for entrant in files:
            entrant.error, entrant.tuned = "", None
        try:
            while standing := {x: path for x, path in files.items() if not x.error}:
                with contextlib.suppress(_Restart):
                    self._attempt(standing)
                    break
        except WorkerError as error:
            self.failure = self.failure or first_line(error)
        self._track.submit("clear").exception()  # The check needs the memory.

    def _attempt(self, files: Mapping[Entrant, Path]) -> None:
        entrants = list(files)
        self._track.build(self._spec, [(path, x.generated) for x, path in files.items()])
        try:
            if self._ahead:
                self._step("compile_ahead")
        except WorkerError:  # A compiler aborted. Files that compile in turn will show whose.
            self._ahead = False
            raise _Restart from None
        self._step("build_inputs")
        for k, entrant in enumerate(entrants):
            with _blaming(entrant):
                self._step("warm_up", k)
        if len(entrants) == 1 and not entrants[0].generated.kernels:
            return
        self._settle()
        with self._alone():
            close = dict(enumerate(entrants))
            if len(close) > 1:
                times = self._step("times", list(close), True)
                for k, entrant in close.items():
                    entrant.default_us = times[k]
                bound = _WORTH_TUNING * min(times.values())
                close = {k: entrant for k, entrant in close.items() if times[k] <= bound}
            for k, entrant in close.items():
                with _blaming(entrant):
                    entrant.tuned = self._step("tune", k)
            if len(close) > 1:
                for k, time in self._step("times", list(close), False).items():
                    close[k].final_us = time
            self._step("give_back")  # before the others go on, and want it

    def _step(self, method: str, *args: object) -> Any:
        return self._track.call(method, *args, timeout=_STEP_SECONDS)


@contextlib.contextmanager
def _blaming(entrant: Entrant) -> Iterator[None]:
    try:
        yield
    except TritonizeError as error:
        entrant.error, entrant.tuned = first_line(error) or "it did not run", []
        raise _Restart from None
