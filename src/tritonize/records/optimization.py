"""The evidence that comes with an optimized file."""

from typing import Literal

from pydantic import BaseModel

from tritonize.records.timing import Timing
from tritonize.records.verdict import Failure, Limit, Method, Verdict


class TunedKernel(BaseModel):
    """The fastest of the configurations that were tried, for one GPU and size class."""

    kernel: str
    gpu: str
    size_class: tuple[bool | int, ...]
    config: dict[str, int]
    tried: int
    device_us: float
    default_us: float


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
    timed: bool
    timing: Timing | None
    recommendation: Literal["use", "keep-pytorch", "untimed"]
    reason: str
    seconds: float

    def checked(self) -> Verdict:
        fields = ("verdict", "failures", "limits", "method", "kernels", "torch_ops")
        return Verdict(**{name: getattr(self, name) for name in fields})
