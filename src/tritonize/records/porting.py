"""What `port` found. All of it was compiled, and none of it was run."""

from typing import Literal

from tritonize.records.bundle import BundleSummary
from tritonize.records.timing import Record

Setting = bool | int | float | str | None
MisfitKind = Literal[
    "shared memory",
    "tensor memory",
    "threads",
    "registers",
    "grid size",
    "cluster size",
    "parameter bytes",
    "allocator",
    "CPU tensor",
    "unsupported type",
    "unsupported instruction",
    "static assertion",
    "compile error",
    "compiler crash",
]


class Misfit(Record):
    """One reason why a kernel cannot run on a target."""

    kind: MisfitKind
    detail: str
    needed: int | None = None
    limit: int | None = None


class Flag(Record):
    """Something to know about a kernel, though it may fit."""

    kind: Literal["no tensor cores", "older tensor cores", "inline assembly"]
    detail: str


class Nearest(Record):
    """The configuration that fits with the fewest changes."""

    changes: dict[str, Setting]
    config: dict[str, Setting]
    grid: tuple[int, int, int] | None
    """None where the launcher computes the grid itself, and must do so with the new sizes."""
    registers: int
    spill_bytes: int
    shared_bytes: int
    occupancy: float


class PortedKernel(Record):
    """One launch, or one configuration of an autotuned launch, compiled for one target."""

    name: str
    fits: bool
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    """Static and dynamic together, without what the driver reserves."""
    occupancy: float = 0.0
    """The share of an SM's warp slots that its resident blocks fill."""
    blocks_per_sm: int = 0
    limiters: list[str] = []
    threads: int = 0
    tensor_memory_columns: int = 0
    parameter_bytes: int = 0
    load_bits: int | None = None
    """The widest load from global memory that a thread makes."""
    matrix_instructions: list[str] = []
    copy_instructions: list[str] = []
    config: dict[str, Setting] = {}
    """The constexpr arguments, and options such as `num_warps`."""
    arguments: dict[str, int] = {}
    """The other arguments that are plain integers."""
    dtypes: list[str] = []
    """Of its tensors, each once."""
    grid: tuple[int, int, int] = (1, 1, 1)
    phase: Literal["import", "forward", "backward"] = "forward"
    case: str = ""
    """Which size of a sweep launched it."""
    tuning: int | None = None
    """The configurations among which one autotuned launch chooses share a number."""
    skipped: bool = False
    """It does not fit, but the autotuner passes over it and finds another that does."""
    misfits: list[Misfit] = []
    flags: list[Flag] = []
    searched: int = 0
    """How many other configurations were compiled in the search for `nearest`."""
    nearest: Nearest | None = None


class PortedTarget(Record):
    target: str
    fits: bool
    kernels: list[PortedKernel] = []
    error: str | None = None
    """Why the launches could not be recorded: the file raised on this target, or crashed."""
    notes: list[str] = []

    @property
    def failing(self) -> list[PortedKernel]:
        """The kernels that keep the file from running here."""
        return [kernel for kernel in self.kernels if not kernel.fits and not kernel.skipped]


class Porting(Record):
    file: str
    subject: str
    """The function or module that was called; empty if the file launches only at import."""
    fits: bool
    evidence: Literal["compiled only"] = "compiled only"
    triton_version: str
    targets: list[PortedTarget]
    never_launched: list[str] = []
    """The file's `@triton.jit` functions that no launch reached on any target."""
    seconds: float = 0.0
    bundle: BundleSummary | None = None
