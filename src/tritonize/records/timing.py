"""What a contest on a GPU measured, and what to do about it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

EAGER = "eager"
COMPILED = "torch.compile"
TRITON = "triton"

HOST_BOUND = 1.1
"""Wall time over device time, beyond which the device time is not what the caller waits for."""
ROUTE_TIE = 1.02
"""A rival must gain this much on the usual route, or the difference may be noise."""

Recommendation = Literal["use", "keep-pytorch"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Estimate(Record):
    """The median of `count` samples, with its 95% interval."""

    median: float
    low: float
    high: float
    count: int


class Contender(Record):
    """One way to compute the result. It has either a `gap` or its measurements."""

    name: str
    gap: str | None = None
    """Why it was not measured."""
    device_us: Estimate | None = None
    """The GPU's time for one call, from a cold L2 cache, without the host's launch overhead."""
    wall_us: Estimate | None = None
    """The wall time a call, when calls follow one another."""
    peak_bytes: int | None = None
    """The most device memory that one call adds, its result included."""
    share_of_copy: float | None = None
    """Compulsory bytes over device time, against a large copy. None if no bytes must move."""
    share_of_bound: float | None = None
    """The roofline's floor over the device time. None if no bound is known."""
    first_call_seconds: float | None = None
    """The first call, with whatever it had to compile."""


class Timing(Record):
    """Contenders that were timed side by side, in one run."""

    gpu: str
    torch_version: str
    triton_version: str
    driver_version: str | None
    copy_gb_per_s: float
    """The bytes that a large copy reads and writes, in 10^9 a second."""
    compulsory_bytes: int
    contenders: list[Contender]
    recommendation: Recommendation
    reason: str
    notes: list[str] = []
    """What may have disturbed the run, such as throttling or another process."""

    def contender(self, name: str) -> Contender:
        return {contender.name: contender for contender in self.contenders}[name]
