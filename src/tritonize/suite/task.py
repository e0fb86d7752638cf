"""One problem's share of a suite, and the key that its results are stored under."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tritonize.measure import OUT_OF_MEMORY
from tritonize.measure.options import BenchOptions
from tritonize.problem.spec import Settings
from tritonize.records.measurement import Effort, Machine, Measurement
from tritonize.records.timing import TRITON
from tritonize.search.generators import Generators
from tritonize.suite.sources import Sources
from tritonize.version import __version__

CANDIDATE = "candidate"

_NO_MEMORY = re.compile(
    rf"{OUT_OF_MEMORY}|out of memory|too little memory|OutOfMemoryError|_ALLOC_FAILED"
)


@dataclass(frozen=True)
class Method:
    """The options that can change a result. They are the same for all tasks of a suite."""

    settings: Settings = field(default_factory=Settings)
    device: str = "cuda"
    max_autotune: bool = False
    seed: int = 0
    target: str = "sm_90"
    generate: bool = True
    """False when the user's own candidates are measured."""
    call_timeout: float = 60.0
    checking: tuple[tuple[str, object], ...] = ()
    """More options for the checker of the user's candidates."""
    port: bool = field(default=True, repr=False)
    """Whether files are compiled for other GPUs too. No time depends on it, so no key does."""

    def bench_options(self) -> BenchOptions:
        """Raises InputError for a bad device or limit."""
        return BenchOptions(
            device=self.device,
            max_autotune=self.max_autotune,
            seed=self.seed,
            timeout=self.call_timeout,
            checking={"target": self.target, **dict(self.checking)},
            brief=self.generate,
        )

    @property
    def contender(self) -> str:
        """One name for all problems, so that the summary can take means over them."""
        return TRITON if self.generate else CANDIDATE


@dataclass(frozen=True)
class Writer:
    """A language model that takes part. It holds no key: the task's process finds that itself."""

    name: str
    identity: str
    """A hash of the model and its server, or of the whole command."""
    generators: Generators
    folder: Path
    """For its files and transcripts."""
    reply_seconds: float

    @property
    def allowed(self) -> dict[str, object]:
        return {x: getattr(self.generators, x) for x in ("rounds", "samples", "max_tokens")}

    def effort(self, **fields: object) -> Effort:
        return Effort.model_validate(self.allowed | fields)

    def seconds(self, for_one_file: float) -> float:
        """The limit on a task, which waits for each reply and examines it, and then the best."""
        replies = self.generators.rounds * self.generators.samples
        return (replies + 1) * for_one_file + replies * self.reply_seconds


@dataclass(frozen=True)
class Task:
    name: str
    """Unique among the suite's problems: a relative path without `.py`."""
    problem: str
    """The name in the records, which the sizes of a built-in problem share."""
    reference: Sources
    function: str | None = None
    candidate: Sources | None = None
    method: Method = Method()
    writer: Writer | None = None
    """The model that writes the file, in place of our own generators."""

    @property
    def contender(self) -> str:
        return self.writer.name if self.writer else self.method.contender

    @property
    def label(self) -> str:
        """Unique among the suite's tasks."""
        return f"{self.name} by {self.writer.name}" if self.writer else self.name

    def key(self, machine: Machine) -> str:
        """`name@hash`. A stored run with this key need not be made again."""
        parts = (
            self.reference.digest,
            self.function,
            self.candidate and self.candidate.digest,
            self.method,
            __version__,
            machine.kind,
            machine.device,
            machine.threads,
            *(machine.versions.get(package) for package in ("torch", "triton")),
            *(
                [self.writer.name, self.writer.identity, *self.writer.allowed.values()]
                if self.writer
                else []
            ),
        )
        return f"{self.name}@{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Result:
    """A task's one run. However it went, one record is that of the task's contender."""

    task: Task
    run: list[Measurement]
    crowded: bool = False
    """Whether memory ran out, so that it may go better with the device to itself."""

    @property
    def entrant(self) -> Measurement:
        return next(m for m in self.run if m.contender == self.task.contender)

    @property
    def failure(self) -> str | None:
        """None if the file is correct and, where there was a device, believably timed."""
        entrant = self.entrant
        if entrant.unanswered:
            return entrant.unanswered
        if entrant.flags:
            return entrant.flags[0].detail
        if entrant.checked == "correct" and (entrant.trusted or entrant.machine.kind == "none"):
            return None
        reason = next((note for note in entrant.notes if note.startswith("Unverifiable:")), None)
        return reason or entrant.gap or entrant.checked


def short_of_memory(messages: Iterable[str]) -> bool:
    """In our words, PyTorch's, CUDA's or a CUDA library's. Only text leaves a worker that died."""
    return any(map(_NO_MEMORY.search, messages))
