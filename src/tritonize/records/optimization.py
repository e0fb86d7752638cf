"""The evidence that comes with an optimized file."""

from typing import Literal

from pydantic import BaseModel

from tritonize.records.timing import Timing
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


class Optimization(BaseModel):
    name: str
    verdict: Literal["correct", "wrong", "unverifiable"]
    failures: list[Failure]
    limits: list[Limit]
    method: Method
    output: str | None = None
    """The file that was written. Nothing is written unless the verdict is `correct`."""
    generator: Literal["compiler", "library", "llm", "user"] = "compiler"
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
            opening = "Not compiled for" if fits is None else "No configuration was found to fit"
            lines.append(f"{opening} {', '.join(names)}: {reason}.")
        return lines

    def checked(self) -> Verdict:
        fields = ("verdict", "failures", "limits", "method", "kernels", "torch_ops")
        return Verdict(**{name: getattr(self, name) for name in fields})
