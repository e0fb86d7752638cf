"""The caller's side of a contest. It outlives any contender's crash, and needs no torch."""

import contextlib
import datetime
import math
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tritonize.errors import InputError
from tritonize.measure import WORKER_ENV
from tritonize.measure.options import BenchOptions
from tritonize.measure.surroundings import watching
from tritonize.problem.spec import ProblemSpec
from tritonize.records.measurement import Flag, Measurement
from tritonize.records.timing import EAGER
from tritonize.verify.trial import Candidate
from tritonize.worker import Limits, Worker, WorkerError
from tritonize.worker.limits import machine_memory
from tritonize.worker.remote import Remote
from tritonize.worker.sandbox import also_writing

Alone = Callable[[], AbstractContextManager[Any]]
"""Entered around whatever needs the device to itself."""
Fields = dict[str, Any]
"""Some of the fields of a `Measurement`."""

_COMPILE_SECONDS = 900.0
_CALLS_A_CONTEST = 100
"""At most, of a contender so slow that it gets only the fewest samples."""
_CROSS_CHECK_US = 25_000
_CLOCKS_APART = {"cuda": 1.4, "cpu": 3.0}
"""The caller's time over the worker's, beyond which noise and throttling explain nothing."""


class _Fouled(Exception):
    """A contender failed. It has been given a gap, and the others start again."""


class Referee(contextlib.ExitStack):
    """Starts a worker, which at once loads the problem and compiles the baselines."""

    def __init__(
        self,
        spec: ProblemSpec,
        options: BenchOptions,
        isolate: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.options, self._isolate = options, isolate
        with contextlib.ExitStack() as starting:
            folder = starting.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-"))
            self._turn_file = Path(folder, "turn")
            self._turn_file.touch()  # A sandbox gets only the file, so it cannot become a link.
            env = also_writing({**WORKER_ENV, **(env or {})}, self._turn_file)
            worker = Worker(env if isolate else {}, isolate)
            worker.limits = Limits(machine_memory() * 3 // 4)
            self._contest = Remote(worker, "tritonize.measure.contest:Contest")
            if not isolate:
                starting.callback(lambda: sys.modules["torch"].cuda.empty_cache())
            starting.callback(self._contest.close)
            self.turn_to(spec)
            self.push(starting.pop_all())

    def turn_to(self, spec: ProblemSpec) -> None:
        """Go on to another problem in the same process."""
        self._contest.build(spec, self.options, self._turn_file, self._isolate)
        self._built = self._contest.built
        self._described = self._contest.submit("describe")
        self._entering = {name: self._enter(name) for name in self.options.baselines}
        self._gaps: dict[str, str] = {}

    @property
    def can_time(self) -> bool:
        self._built.result()
        return bool(self._described.result()[1].kind != "none")

    def settle(self) -> None:
        """Wait until the worker is idle."""
        for future in self._entering.values():
            future.exception()

    def measure(
        self,
        candidates: Mapping[str, Candidate],
        known: Mapping[str, Fields],
        alone: Alone = contextlib.nullcontext,
    ) -> list[Measurement]:
        """A record for each baseline and each name in `known`. Only `candidates` are run."""
        baselines = self.options.baselines
        contenders: dict[str, Candidate | None] = {**dict.fromkeys(baselines), **candidates}
        found: dict[str, Fields] = {name: {"gap": "there is no GPU here"} for name in contenders}
        while self.can_time:
            with contextlib.suppress(_Fouled):
                taking_part = {n: c for n, c in contenders.items() if n not in self._gaps}
                found = self._attempt(taking_part, alone)
                found |= {name: {"gap": gap} for name, gap in self._gaps.items()}
                break
        case, machine = self._described.result()
        known = {name: {"checked": "baseline"} for name in baselines} | dict(known)
        shared = {
            "run": uuid.uuid4().hex[:16],
            "run_size": len(known),
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "case": case,
            "machine": machine,
            "seed": self.options.seed,
        }
        return [
            Measurement.model_validate(
                shared | {"contender": name} | _merged(fields, found.get(name, {}))
            )
            for name, fields in known.items()
        ]

    def _enter(self, name: str, candidate: Candidate | None = None) -> Future[float]:
        self._contest.revive()
        timeout = _COMPILE_SECONDS if candidate is None else self.options.timeout
        return self._contest.submit("enter", name, candidate, timeout=timeout)

    def _attempt(
        self, contenders: Mapping[str, Candidate | None], alone: Alone
    ) -> dict[str, Fields]:
        for name in list(self._entering):
            with self._blaming(name):
                self._entering.pop(name).result()
        seconds = 0.0
        for name, candidate in contenders.items():
            with self._blaming(name):
                seconds += self._enter(name, candidate).result()
        options = self.options
        timeout = options.timeout + 4 * options.seconds + _CALLS_A_CONTEST * seconds
        with alone():
            gpu = self._contest.call("calibrate", timeout=_COMPILE_SECONDS)
            with self._blaming(None), watching(gpu) as notes:
                found: dict[str, Fields] = self._contest.call(
                    "run", list(contenders), timeout=timeout
                )
            for name, fields in found.items():
                fields["notes"] = fields.get("notes", []) + notes
                if contenders[name] is not None and "wall_us" in fields and not fields["flags"]:
                    with self._blaming(name):
                        fields["flags"] = self._cross_check(name, fields["wall_us"].median)
        return found

    def _cross_check(self, name: str, claimed_us: float) -> list[Flag]:
        """No code in the worker can reach this process's clock."""
        count = min(math.ceil(_CROSS_CHECK_US / max(claimed_us, 1e-3)), 2000)
        apart = _CLOCKS_APART[self.options.device]

        def clocked(method: str, *args: object) -> tuple[Any, float]:
            began = time.perf_counter()
            timeout = self.options.timeout + _CALLS_A_CONTEST * claimed_us / 1e6
            answer = self._contest.call(method, name, *args, timeout=timeout)
            return answer, 1e6 * (time.perf_counter() - began)

        for _ in range(4):
            # A busy CPU can slow the sampling tenfold, and so make a false time look likely.
            if self.options.device == "cuda":
                _, seen_us = clocked("repeat", count)
                if seen_us <= apart * (count * claimed_us + 5000):
                    return []
            # Both clocks time the same calls, so a machine that has become busy shows on both.
            theirs_us, ours_us = clocked("time_again")
            if ours_us <= apart * (theirs_us + 5000):
                return []
        detail = (
            f"The same calls take {theirs_us:,.1f} us by the worker's clock, but "
            f"{ours_us:,.1f} us by another process's."
        )
        return [Flag(kind="timer", detail=detail)]

    def _whose_turn(self) -> str:
        with contextlib.suppress(OSError), self._turn_file.open("rb") as file:
            return file.read(1 << 16).decode(errors="replace").partition("\0")[0] or EAGER
        return EAGER

    @contextlib.contextmanager
    def _blaming(self, name: str | None) -> Iterator[None]:
        """A failure is this contender's; or, given None, that of the one whose turn it was."""
        try:
            yield
        except (WorkerError, InputError) as error:
            name = name or self._whose_turn()
            if name == EAGER or name in self._gaps:
                raise
            self._gaps[name] = str(error).strip().partition("\n")[0]
            raise _Fouled from None


def _merged(known: Fields, found: Fields) -> Fields:
    return {**found, **known, "notes": [*known.get("notes", []), *found.get("notes", [])]}
