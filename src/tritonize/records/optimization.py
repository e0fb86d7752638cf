"""The evidence that comes with an optimized file."""

from typing import Literal

from pydantic import BaseModel, computed_field

from tritonize.records.generated import Generator
from tritonize.records.timing import Estimate, Timing
from tritonize.records.verdict import Failure, Limit, Method, Verdict

Evidence = Literal["measured", "compiled only"]


class TableEntry(BaseModel):
    kernel: str
    gpu: str
    """A model, or an architecture."""
    size_class: tuple[bool | int, ...]
    """Empty for every class that has no entry of its own."""
    config: dict[str, int]


class TunedKernel(TableEntry):
    """The fastest of the configurations that were tried, for one GPU and size class."""

    tried: int
    device_us: float
    default_us: float


class TargetFit(BaseModel):
    """Whether the example's launches fit one architecture."""

    target: str
    fits: bool | None
    """None if it could not be found out."""
    evidence: Evidence = "compiled only"
    entries: list[TableEntry] = []
    """What the table holds for it, where a default does not fit."""
    reason: str | None = None
    """Why it does not fit, or is not known to."""


Fate = Literal[
    "chosen",
    "slower",  # or as fast as an earlier one
    "failed",  # it did not compile, run or fit in memory
    "wrong",
    "unverifiable",
    "left-out",  # by --route
    "unmeasured",
]


class Rival(BaseModel):
    """One of the compiler's ways to compute a problem's matmuls and convolutions."""

    route: str
    torch_ops: list[str] = []
    fate: Fate
    detail: str = ""
    """Why it lost, unless its time says so."""
    default_us: float | None = None
    """A whole call, with default configurations: the device's time, or the host's if longer."""
    final_us: float | None = None
    """The same after tuning. Only rivals that were close to each other have it."""

    @property
    def failed_its_check(self) -> bool:
        return self.fate in ("wrong", "unverifiable")

    @property
    def standing(self) -> str:
        """Its time and what befell it, in a few words."""
        time = self.final_us or self.default_us
        measured = f"{time:,.1f} us" + " before tuning" * (not self.final_us) if time else ""
        befell = {
            "failed": "did not run",
            "wrong": "failed the check",
            "unverifiable": "could not be checked",
            "left-out": "left out",
        }
        return ", ".join(filter(None, [measured, befell.get(self.fate)])) or "not measured"


Result = Literal[
    "correct",
    "wrong",
    "unverifiable",
    "rejected",  # it leaves the work to PyTorch, or breaks another rule for a foreign file
    "flagged",  # it passed the check, but its time cannot be believed, or it has none
    "no-code",
    "cut",  # the reply ended at its token limit
    "refused",  # the model declined, or our compiler did not take the reference
]


class Attempt(BaseModel):
    """One try at a kernel, by any generator."""

    generator: Generator
    label: str
    round: int = 0
    """From 1 for a model's replies, and 0 for the others."""
    sample: int = 0
    """From 1 for a model's replies."""
    verdict: Result
    """The last word: one that fails its second check is no longer `correct`."""
    detail: str = ""
    """Why it is not correct."""
    device_us: Estimate | None = None
    wall_us: Estimate | None = None
    eager_us: Estimate | None = None
    """Eager PyTorch's device time in the same run."""
    share_of_bound: float | None = None
    findings: list[str] = []
    """The doctor's rules that apply to it."""
    input_tokens: int = 0
    output_tokens: int = 0
    sha256: str = ""
    """Of its source."""
    chosen: bool = False


Stop = Literal["rounds", "roofline", "correct", "tokens", "provider", "interrupted"]


class ModelRun(BaseModel):
    """What was asked of a language model. Replies that came from a transcript count too."""

    model: str
    rounds: int = 0
    """Those that got a reply."""
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    """Whether some counts are ours, since the provider gave none."""
    resumed: int = 0
    """The replies that came from the transcript, and cost nothing this time."""
    stopped: Stop = "rounds"
    detail: str = ""
    """Why it stopped, as a sentence."""
    transcript: str | None = None


class Confinement(BaseModel):
    """Whether foreign code ran in a sandbox."""

    active: bool
    note: str


class Optimization(BaseModel):
    name: str
    verdict: Literal["correct", "wrong", "unverifiable"]
    failures: list[Failure]
    limits: list[Limit]
    method: Method
    output: str | None = None
    """The file that was written. Nothing is written unless the verdict is `correct`."""
    generator: Generator = "compiler"
    kernels: list[str]
    """The kernels that ran while the file was checked."""
    torch_ops: list[str]
    domain: list[str]
    """What the file takes, as its docstring says it."""
    tuned: list[TunedKernel]
    targets: list[TargetFit] = []
    timed: bool
    timing: Timing | None
    recommendation: Literal["use", "keep-pytorch", "untimed"]
    reason: str
    seconds: float
    waited_seconds: float = 0.0
    """The part of `seconds` that went on waiting for other problems of a suite."""
    route: str = ""
    """How the file computes matmuls and convolutions. Empty if it has none."""
    rivals: list[Rival] = []
    """Every route, this one included. Empty where there was only one."""
    attempts: list[Attempt] = []
    """Empty where our own generators were the only ones."""
    choice: str = ""
    """How the winner was chosen among the attempts."""
    llm: ModelRun | None = None
    sandbox: Confinement | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def backward(self) -> bool:
        """Whether the file has a backward pass, which the times then include."""
        return self.method.backward

    def portability(self) -> list[str]:
        """Sentences on the targets that nothing was run on."""
        others = [fit for fit in self.targets if fit.evidence == "compiled only"]
        lines = []
        if fitting := [
            fit.target + " (by an entry)" * bool(fit.entries) for fit in others if fit.fits
        ]:
            lines.append(f"Compiled only, at the example's size: fits {', '.join(fitting)}.")
        failing: dict[tuple[bool | None, str | None], list[str]] = {}
        for fit in (fit for fit in others if not fit.fits):
            failing.setdefault((fit.fits, fit.reason), []).append(fit.target)
        for (fits, reason), names in failing.items():
            misfit = "No configuration was found to fit"
            misfit = "Does not fit" if self.generator in ("llm", "user") else misfit
            opening = "Not compiled for" if fits is None else misfit
            lines.append(f"{opening} {', '.join(names)}: {reason}.")
        return lines

    def routing(self) -> str:
        """Which route was taken, and on what grounds, in one line."""
        chosen = next((rival for rival in self.rivals if rival.fate == "chosen"), None)
        if chosen is None:
            return f"Route: {self.route}." * bool(self.route and not self.rivals)
        others = [rival for rival in self.rivals if rival is not chosen]
        untried = "; ".join(rival.route for rival in others if rival.fate == "unmeasured")
        if untried and chosen.default_us is None:
            return f"Route: {self.route}. Nothing was measured to choose it. The others: {untried}."
        if all(rival.fate == "left-out" for rival in others):
            return f"Route: {self.route}, by {others[0].detail}."
        own = f" ({chosen.standing})" * bool(chosen.default_us)
        beaten = "; ".join(f"{rival.route} ({rival.standing})" for rival in others)
        return f"Route: {self.route}{own}, over {beaten}."

    def mishaps(self) -> list[str]:
        """A sentence on each route that did not run, or did not pass the check."""
        return [
            f"{rival.route[:1].upper()}{rival.route[1:]} ({rival.standing}): {rival.detail}"
            for rival in self.rivals
            if rival.failed_its_check or rival.fate == "failed"
        ]

    def checked(self) -> Verdict:
        fields = ("verdict", "failures", "limits", "method", "kernels", "torch_ops")
        return Verdict(**{name: getattr(self, name) for name in fields})
