"""What the checker's three processes say to each other. Nothing here imports torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tritonize.problem.spec import CandidateSpec
from tritonize.records.verdict import Failure

Sizes = tuple[int, ...]
"""A value for each of the problem's free sizes."""

GIVEN = ("example", "make_inputs")
"""The kinds of values that come from the user."""
INFINITE, NAN = ("masked", "infinite"), ("nan", "nan first")
NONFINITE = INFINITE + NAN
"""The keys of `recipes.FLOATS` that hold infinities or NaN."""

OFF_BOUNDARY = ("sliced", "misaligned")
"""The layouts that start inside 16 bytes. PyTorch's attention on a GPU then breaks the context."""

FEW_DRAWS, SOME_DRAWS, MANY_DRAWS = 6, 96, 256
"""Calls of a random candidate. The few are just enough to convict one that is far off."""


@dataclass(frozen=True)
class LiveCandidate:
    """A callable from a running program: see `candidates.live_candidate`."""

    pickled: bytes = field(default=b"", repr=False)
    sources: dict[str, str] = field(default_factory=dict, repr=False)
    """The text of notebook cells and the like, which `triton.jit` must read."""
    target: Any = None
    """The callable itself, where it cannot be pickled and so stays in this process."""


Candidate = CandidateSpec | LiveCandidate


@dataclass(frozen=True)
class Options:
    """How to check. `Checker.check` takes these as keywords."""

    strict: bool = False
    """Limits are failures."""
    own: bool = False
    """The file is one of ours: it may refuse sizes outside its stated domain, and nothing else."""
    needs_kernel: bool = True
    """A candidate is wrong if PyTorch does all its work."""
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    exact_shapes: bool = False
    finite: bool = False
    """No trial holds NaN or an infinity."""
    require_gpu: bool = False
    sanitize: bool = False
    target: str = "sm_90"
    """What to compile for where there is no GPU."""
    timeout: float = 60.0
    """Seconds for one call of the candidate, compilation included."""
    memory: float | None = None
    """GiB for the candidate's process; by default three quarters of the machine's."""
    shrink: bool = True


@dataclass(frozen=True)
class Trial:
    """One input, and one way of running the candidate on it."""

    sizes: Sizes
    values: str = "normal"
    """A key of `recipes.FLOATS`, or "example", or "make_inputs"."""
    layout: str = "example"
    """A key of `recipes.LAYOUTS`."""
    only: int | None = None
    """The one tensor argument that has the layout, or else the values. None means all."""
    seed: int = 0
    other_scalars: bool = False
    scalar: tuple[int, int] | None = None
    """With `other_scalars`: one int or bool argument's place and value, instead of the floats."""
    setting: tuple[int, int] | None = None
    """With `other_scalars`: the same for an argument of the constructor."""
    order: Literal["forward", "reversed", "concurrent"] = "forward"
    config: int | None = 0
    """The autotune configuration; None lets the autotuner run, as on a user's first call."""
    later: bool = False
    """A second call, with new values in the memory of the first."""
    after: Sizes | None = None
    """The same instance of a module is first called at these sizes."""
    gradients: bool = False
    frozen: int | None = None
    """The one floating-point input that needs no gradient."""
    other_mode: bool = False
    """A module that the problem has in training is in evaluation, or the other way round."""
    as_built: bool = False
    """A module keeps the state that its constructor gave it, from the same seed on both sides."""
    draws: int = 1
    """How many calls make a sample, when the reference is random."""


@dataclass(frozen=True)
class Recipe:
    """Source that builds a trial's arguments: the same in each process, and in a repro script."""

    trial: Trial
    fill: str
    """Assigns a new tensor to each name."""
    views: str
    """Gives the tensors their layout, once they are on the device."""
    names: dict[int, str]
    """The variable for each argument that is built, by its place among the flattened arguments."""
    scalars: dict[int, Any]
    init_args: tuple[Any, ...] | None
    """The constructor's arguments, where they are not the example's."""
    description: str
    elements: int
    """The size of the largest tensor that the reference reads or makes."""
    large: bool = False
    """Too large to send: each side builds it on the GPU."""
    earlier: "Recipe | None" = None
    """The call that `Trial.after` asks for."""
    loose: tuple[str, ...] = ()
    """The module's tensors outside its state_dict that the reference changes."""

    def with_gradients(self) -> "Recipe":
        return replace(self, trial=replace(self.trial, gradients=True, draws=1))


@dataclass(frozen=True)
class Plan:
    """What probing the reference found."""

    names: tuple[str, ...]
    """What to call each free size."""
    example: Sizes
    starts: tuple[Sizes, ...]
    """Sizes around which trials can be laid out, best first. The candidate may refuse some."""
    values: str
    """The values of an ordinary trial: the first kind on which the reference stays finite."""
    random: bool
    notes: tuple[str, ...] = ()
    mode: Literal["train", "eval"] | None = None
    last_op: str = ""
    """The ATen op with which the reference ends."""
    backward: bool = False
    """Gradients are required, and a module is tried in its other mode too."""
    mode_matters: bool = False
    other_random: bool = False
    """As `random`, for the other mode."""


@dataclass(frozen=True)
class Raised:
    """An exception from the candidate."""

    kind: Literal["refusal", "compile", "exception", "unsupported"]
    detail: str
    stated: bool = False
    """A ValueError or TypeError that the candidate's own file raised before any launch."""
    about_gpu: bool = False
    """It speaks of a GPU, and there is none."""


@dataclass
class Run:
    """What came of calling the candidate."""

    observation: bytes = field(default=b"", repr=False)
    """Pickled, and opened only by the judge."""
    failure: Failure | None = None
    raised: Raised | None = None
    too_long: bool = False
    work: int = 0
    """The interpreter's steps."""
    kernels: list[str] = field(default_factory=list)
    torch_ops: list[str] = field(default_factory=list)
    configs: int = 1
    chosen: str = ""
    extra_state: bool = False
    """The candidate is a module that holds tensors which the reference does not."""
    skipped: str = ""
    """Why there is nothing to compare, though nothing went wrong."""
    fatal: bool = False
    """The worker is gone, or its CUDA context is."""


@dataclass(frozen=True)
class Ruling:
    """What the judge made of a run."""

    failure: Failure | None = None
    score: float = 0.0
    compared: bool = True
    note: str = ""
    resend: bool = False
    """The candidate's GPU memory could not be opened, so its result must come by file."""


def smaller(size: int) -> list[int]:
    """The sizes to try when shrinking a failure: just past each possible block size."""
    # Not 1, where strides mean nothing and another fault may take this one's place.
    ladder = [2, 3, *(2**power + 1 for power in range(2, size.bit_length()))]
    return [step for step in ladder if step < size]
