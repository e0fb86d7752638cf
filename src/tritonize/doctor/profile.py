"""What every reader fills."""

from dataclasses import dataclass, field

from tritonize.doctor.cpu.record import CpuRun
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.timelines.record import Timeline


@dataclass
class Profile:
    format: str
    """As a person would say it: "Nsight Compute CSV, raw page"."""
    file: str = ""
    kernels: list[Kernel] = field(default_factory=list)
    timeline: Timeline | None = None
    cpu: list[CpuRun] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
