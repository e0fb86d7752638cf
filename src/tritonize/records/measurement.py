"""One contender on one input: a line of a results file."""

import hashlib
from typing import Literal

from tritonize.records.roofline import Roofline
from tritonize.records.timing import COMPILED, EAGER, Estimate, Record

SCHEMA = 1
AUTOTUNED = "torch.compile max-autotune"
BASELINES = (EAGER, COMPILED, AUTOTUNED)
# Stored notes are recognised by these words.
CROWDED_CORES = "A thread waited for a free core"
SHARED_GPU = "Any work of theirs is in these times."

Checked = Literal["correct", "wrong", "unverifiable", "unchecked", "baseline"]


class Flag(Record):
    """A reason not to believe a time."""

    kind: Literal[
        "unfinished",  # work goes on after the call returns, on another stream or thread
        "lazy",  # a result is not a plain tensor
        "cached",  # a result is remembered, by address or by content
        "outputs",  # the results of the timed calls are wrong
        "timer",  # a clock was patched, or disagrees with another process's
        "settings",  # a precision flag was changed
        "below-floor",  # faster than the device can be
    ]
    detail: str


class Machine(Record):
    device: str
    """The name of the GPU or CPU; empty where there was none to time on."""
    kind: Literal["cuda", "cpu", "none"]
    driver: str | None = None
    threads: int | None = None
    """PyTorch's threads, on a CPU."""
    versions: dict[str, str] = {}
    """Of tritonize, Python, torch, Triton, CUDA and cuDNN, by name in lower case."""


class Case(Record):
    """What was computed. Records of equal `key` may be set against each other."""

    problem: str
    inputs: list[str] = []
    """Each example argument, much as `--input` would state it; then what else sets the size."""
    elements: int = 0
    """The size of the example, for plots: its stored elements, or else its largest integer."""
    tf32: bool = False
    autocast: str | None = None
    eval: bool = False
    backward: bool = False
    """Whether a call is the forward pass and the backward one."""
    sha256: str = ""
    """Of the reference's source."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.problem, tuple(self.inputs), *self.modes

    @property
    def modes(self) -> tuple[object, ...]:
        return self.tf32, self.autocast, self.eval, self.backward


class Judged(Record):
    """One reply of a model."""

    round: int
    sample: int
    verdict: str
    """As in an attempt of `optimize`."""


class Effort(Record):
    """How a language model came to its file, or to none."""

    pattern: str = ""
    """The kind of problem, such as "reduction"."""
    rounds: int
    samples: int
    max_tokens: int | None = None
    """These three are what it was allowed."""
    replies: list[Judged] = []
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    stopped: str = ""
    sandboxed: bool | None = None
    unanswered: str | None = None
    """What ended the run that was not the model's doing. Such a record counts in no share."""


class Measurement(Record):
    """It has either a `gap` or its times. Times are in microseconds."""

    run: str
    """Shared by the contenders that were timed side by side. Ratios hold only within a run."""
    run_size: int
    """How many records the run has."""
    date: str
    """In UTC, as ISO 8601."""
    task: str = ""
    """What `suite` knows the run by when it resumes."""
    case: Case
    machine: Machine
    precision: dict[str, str] = {}
    """PyTorch's precision flags while the contenders ran."""
    seed: int = 0

    contender: str
    checked: Checked
    """The checker's verdict; "unchecked" if there is none; "baseline" for PyTorch's own."""
    sha256: str = ""
    """Of the candidate's source."""
    source: str | None = None
    """The text of a generated file."""
    torch_ops: list[str] = []
    """What a candidate leaves to PyTorch."""
    route: str = ""
    """How a generated file computes its matmuls and convolutions."""
    seconds: float | None = None
    """What a suite took to make, check and time it, without the waits for other problems."""
    llm: Effort | None = None
    """Where the contender is a language model."""

    gap: str | None = None
    """Why it was not timed."""
    device_us: Estimate | None = None
    wall_us: Estimate | None = None
    device_samples: list[float] = []
    wall_samples: list[float] = []
    us_by_threads: dict[int, float] = {}
    """On a CPU, the median time with fewer threads."""
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    """The first call, with whatever it had to compile."""
    roofline: Roofline | None = None
    share_of_bound: float | None = None
    """The roofline's floor over the device time."""
    flags: list[Flag] = []
    notes: list[str] = []
    """What may have disturbed the run, such as throttling or another process."""

    @property
    def unanswered(self) -> str | None:
        return self.llm.unanswered if self.llm else None

    @property
    def disturbed(self) -> bool:
        """Whether other work shared the device while it was timed."""
        return any(CROWDED_CORES in note or SHARED_GPU in note for note in self.notes)

    @property
    def trusted(self) -> bool:
        """Whether its time may enter a ratio, a ranking or a mean."""
        return self.device_us is not None and not self.flags and self.checked != "wrong"


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
