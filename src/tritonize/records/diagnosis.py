"""What `doctor` found. Times are in microseconds, and shares run from 0 to 1.

Names of kernels and ranges, and figures, are all that it keeps of a profile.
"""

from typing import Literal

from tritonize.records.timing import Record


class Finding(Record):
    rule: str
    subject: str
    """A kernel's or a range's name."""
    evidence: str
    advice: str
    saving_us: float | None = None
    """An estimate of what a fix could save, over the whole profile; None without times."""
    saving_share: float | None = None
    """Of all the time in its profile."""
    file: str = ""
    location: str | None = None
    """A source line, as `model.py:12`."""
    problem: str | None = None
    """The text of a problem file for `optimize`."""
    problem_file: str | None = None
    """Where that was written."""


class Unmeasured(Record):
    """Rules that could not be judged, and the command that collects what they need."""

    rules: list[str]
    subjects: list[str]
    command: str
    file: str = ""


class KernelSummary(Record):
    """The launches of one kernel. None means not measured; work and traffic are of one launch."""

    name: str
    file: str = ""
    launches: int = 1
    time_us: float | None = None
    """Of all its launches."""
    estimated: bool = False
    """Its time, shares and traffic come from its source, and not from a run."""
    compute_share: float | None = None
    dram_share: float | None = None
    occupancy: float | None = None
    registers: int | None = None
    flops: float | None = None
    peak_flops_per_second: float | None = None
    peak_dram_bytes_per_second: float | None = None
    traffic_bytes: dict[Literal["shared", "L1", "L2", "DRAM"], float] = {}


class Access(Record):
    """How one load or store in a Triton kernel meets memory."""

    kernel: str
    location: str
    text: str
    kind: Literal["load", "store", "atomic"]
    bits: int | None = None
    """What one thread moves at once."""
    sector_use: float
    """The share that it uses of the 32-byte sectors which it touches."""
    moved_bytes: float
    reread_bytes: float = 0.0
    itemsize: int
    offsets: list[list[int | None]] = []
    """The bytes from its lowest address, for a corner of one program's tile; None where masked."""


class Lane(Record):
    """A row of a timeline's picture: how busy it was in each of equal steps of time."""

    name: str
    busy: list[float]


class TimelineSummary(Record):
    file: str = ""
    device: str | None = None
    wall_us: float
    gpu_busy_us: float
    steps: int | None = None
    breakdown_us: dict[str, float] = {}
    """Along the critical path, so that it adds up to `wall_us`."""
    lanes: list[Lane] = []


class CpuSummary(Record):
    name: str
    file: str = ""
    wall_us: float | None = None
    figures: dict[str, float] = {}


class Source(Record):
    file: str
    format: str
    kind: Literal["kernel", "timeline", "cpu"] = "kernel"
    """Which rules it was put to."""


class Change(Record):
    """A finding, a kernel's time or a part of the breakdown, before and now."""

    kind: Literal["finding", "kernel", "time"]
    subject: str
    rule: str | None = None
    state: Literal["gone", "new", "better", "worse", "same", "unknown"]
    """A finding's is unknown if one side has it and the other did not measure it."""
    before_us: float | None = None
    """For a finding, what a fix could save."""
    after_us: float | None = None
    per: Literal["launch", "step"] | None = None
    """None for times over the whole profile."""


class Diagnosis(Record):
    findings: list[Finding] = []
    """Best gain first."""
    not_measured: list[Unmeasured] = []
    sources: list[Source] = []
    kernels: list[KernelSummary] = []
    accesses: list[Access] = []
    timelines: list[TimelineSummary] = []
    cpu: list[CpuSummary] = []
    changes: list[Change] | None = None
    notes: list[str] = []
    output: str | None = None
    """The page that was written."""
