"""What a worker learns of one launch. It is plain data, and totals are of the whole grid."""

from dataclasses import dataclass, field
from typing import Literal

from tritonize.doctor.kernels.record import Site
from tritonize.records.porting import PortedKernel

Form = Literal["tensor", "ieee", "dot", "broadcast"]
"""All but the first miss the tensor cores: by precision, by type or size, by having no dot."""


@dataclass(frozen=True)
class Flow:
    """The traffic of one load, store or atomic of the source. All but counts are in bytes."""

    site: Site
    kind: Literal["load", "store", "atomic"]
    buffer: str
    """The parameter that points to it."""
    itemsize: int
    tile_size: int
    bits: int | None
    possible_bits: int
    """What a thread could move at once, if the compiler knew the addresses."""
    pipelined: bool
    descriptor: bool
    gathered: bool
    """Its addresses come from data."""
    stride: int | None
    """The usual distance between a tile's nearest addresses."""
    offsets: list[list[int | None]]

    used: float
    """Distinct within each tile."""
    tile_bytes: float
    """The sectors of each tile."""
    requests: float
    """Warp instructions. A bulk copy makes none."""
    request_bytes: float
    """The sectors of each request. One that a thread fills by narrow accesses counts once."""
    request_used: float
    lines: float
    """The 128-byte lines of each request, which L1 takes one at a time."""
    l2: float
    dram: float
    first: float
    """Its part of the distinct sectors of its buffer: the least that DRAM could move."""
    reread: float
    """What it uses of bytes that were loaded before."""
    evicted: float
    """The part of `dram` that the same program had touched before."""
    distance: float
    """What the whole GPU moves between those two times."""
    pieces: float = 1.0
    """The requests by which one thread fills a sector."""

    @property
    def sector_use(self) -> float:
        return min(self.request_used / self.request_bytes, 1.0)


@dataclass(frozen=True)
class Product:
    """A matrix product of the source."""

    site: Site
    products: float
    form: Form
    cost: float = 1.0
    """On tensor cores, against a product of 16-bit numbers."""
    by_hand: bool = False
    """Written as a broadcast and a sum."""


@dataclass(frozen=True)
class Work:
    flows: tuple[Flow, ...]
    products: tuple[Product, ...]
    float_ops: float
    """Outside the products."""
    waits: float
    """The times that one program waits for its loads, one after another."""
    loops: bool


@dataclass(frozen=True)
class Study:
    compiled: PortedKernel
    location: str
    block_limits: dict[str, int]
    spill_bytes: int
    tensor_bytes: int
    """Of all the tensors that it is given."""
    launches: int = 1
    choice: int | None = None
    """Its place among an autotuner's configurations."""
    choices: tuple[int, int] = (1, 1)
    """How many of them were studied, and how many there are."""
    settings: str = ""
    """What the autotuner sets."""
    work: Work | None = None
    """None where the interpreter could not run it."""
    sampled: int = 0
    steps: int | None = None
    """Where loops were cut, after how many steps."""
    wants_values: bool = False
    written: frozenset[str] | None = None
    """The parameters that it writes through, if known."""
    notes: tuple[str, ...] = ()

    @property
    def programs(self) -> int:
        x, y, z = self.compiled.grid
        return x * y * z


@dataclass
class Studies:
    launches: list[Study] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
