"""What `bench` found."""

from typing import Literal

from tritonize.records.measurement import Measurement
from tritonize.records.timing import Record


class Match(Record):
    """A candidate against another contender of its run."""

    run: str
    contender: str
    rival: str
    clock: Literal["device", "wall"]
    """Wall time decides where the host holds either of the two back."""
    speedup: float
    outcome: Literal["faster", "tie", "slower"]


class Benchmark(Record):
    timed: bool
    """False where there was no GPU."""
    matches: list[Match]
    records: list[Measurement]
    output: str | None = None
    """The results file that the records were added to."""
    csv: str | None = None

    @property
    def passed(self) -> bool:
        """Whether no candidate is wrong, unverifiable or flagged, or failed to run."""
        return not any(
            row.flags or row.checked in ("wrong", "unverifiable") or (self.timed and row.gap)
            for row in self.records
            if row.checked != "baseline"
        )
