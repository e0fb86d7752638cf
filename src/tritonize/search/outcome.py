"""What a search gives, whoever wrote the file."""

from dataclasses import dataclass

from tritonize.problem.spec import ProblemSpec
from tritonize.records.generated import Brief
from tritonize.records.measurement import Measurement
from tritonize.records.optimization import Optimization


@dataclass(frozen=True)
class Outcome:
    source: str
    record: Optimization
    measurements: list[Measurement]
    """Empty where nothing was timed, unless `options` were given."""
    brief: Brief | None = None
    """The problem as it was described, if anyone but tritonize wrote a kernel."""


def origin_of(spec: ProblemSpec) -> str:
    return f"the reference in {spec.path.name}" if spec.path else "a reference in PyTorch"
