"""One launch of a kernel, whichever tool saw it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Site:
    """The source line that is most to blame for one rule's finding."""

    location: str
    """As `softmax.py:12`."""
    text: str = ""


@dataclass
class Kernel:
    """None means not measured, never zero. Shares run from 0 to 1; counts are of one launch."""

    name: str
    triton: bool | None = None
    """None leaves it to be worked out from the name and the launch."""
    arch: str | None = None
    """As `sm_90`."""
    launches: int = 1
    """How many like launches this record stands for."""
    time_us: float | None = None
    cycles: float | None = None
    location: str | None = None
    """Where it is defined, for findings that have no site."""
    sites: dict[str, Site] = field(default_factory=dict)
    """By rule id."""
    cleared: frozenset[str] = frozenset()
    """The rules that the profiler judged for itself and passed, without giving its figures."""

    # The launch.
    blocks: float | None = None
    block_threads: float | None = None
    sms: float | None = None
    waves: float | None = None
    """The grid, over the blocks that the whole GPU holds at once."""

    # What the compiler gave it. Spills and stack are bytes a thread, in the code and not as run.
    registers: float | None = None
    static_shared_bytes: float | None = None
    dynamic_shared_bytes: float | None = None
    spill_store_bytes: float | None = None
    spill_load_bytes: float | None = None
    stack_bytes: float | None = None

    occupancy_limit: float | None = None
    """The share of an SM's warps that its resources allow."""
    occupancy: float | None = None
    """As achieved."""
    block_limits: dict[str, float] = field(default_factory=dict)
    """Blocks an SM, by `registers`, `shared memory`, `warps`, `blocks` or `barriers`."""

    # Shares of peak.
    compute_share: float | None = None
    memory_share: float | None = None
    """Of the busiest memory unit, which need not be DRAM."""
    dram_share: float | None = None
    l1_share: float | None = None
    l2_share: float | None = None
    tensor_share: float | None = None
    fma_share: float | None = None
    issue_share: float | None = None
    """Of cycles in which a scheduler issued an instruction."""

    # Global memory, in sectors of 32 bytes.
    sectors: float | None = None
    ideal_sectors: float | None = None
    load_sector_use: float | None = None
    """The share of each sector's bytes that loads use."""
    store_sector_use: float | None = None
    load_sectors: float | None = None
    store_sectors: float | None = None
    load_requests: float | None = None
    store_requests: float | None = None

    shared_wavefronts: float | None = None
    ideal_shared_wavefronts: float | None = None

    # Local memory as run, in warp instructions.
    spill_instructions: float | None = None
    local_instructions: float | None = None
    """Spills, and arrays that are indexed at run time."""
    local_sectors: float | None = None
    uses_local_memory: bool | None = None
    """For a profile that says so without counting."""
    instructions: float | None = None

    active_threads: float | None = None
    """Of a warp's 32, on average."""
    unmasked_threads: float | None = None
    """Those of them that no predicate turns off."""
    stalls: dict[str, float] = field(default_factory=dict)
    """Shares of a warp's time, by `global memory`, `shared memory`, `barrier` or `memory queue`."""

    l2_hit_rate: float | None = None
    l2_capacity_bytes: float | None = None
    footprint_bytes: float | None = None
    """The distinct bytes that it reads and writes: the least that DRAM could move."""
    shared_traffic_bytes: float | None = None
    l1_bytes: float | None = None
    l2_bytes: float | None = None
    """Between the SMs and L2."""
    dram_bytes: float | None = None

    flops: float | None = None
    tensor_flops: float | None = None
    """The part of `flops` that tensor cores do. 0 says that it uses none."""
    multiplies_matrices: bool | None = None
    """True where the source shows a dot."""
    peak_flops_per_second: float | None = None
    peak_dram_bytes_per_second: float | None = None
