"""The GPUs that kernels are compiled for, and what each allows. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tritonize.errors import InputError

KIB = 1024
RESERVED_SHARED = KIB
"""The shared memory that NVIDIA's driver adds to every block."""
SECTOR_BYTES = 32
"""The least that a GPU moves between its caches and its memory."""
LINE_BYTES = 128
LARGEST_HEAD = 256
"""The largest head size that the attention kernels take."""


class Rates(NamedTuple):
    """Roughly what a card reaches. They only have to rank the doctor's faults."""

    dram_gb_per_s: int
    l2_gb_per_s: int
    clock_ghz: float
    tensor_tflops: int
    """With 16-bit operands."""


@dataclass(frozen=True)
class Card:
    """One product of an architecture."""

    name: str
    sms: int
    memory_gib: int
    l2_mib: int
    rates: Rates


@dataclass(frozen=True)
class Target:
    """One GPU architecture. On AMD, read "compute unit" for SM and "wave" for warp."""

    name: str
    products: tuple[str, ...]
    card: Card
    """The product that answers when code asks about the device."""
    shared_per_sm: int
    shared_per_block: int
    warps_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int = 65_536
    warp_size: int = 32
    threads_per_block: int = 1024
    shared_granule: int = 128
    """Shared memory is given out in pieces of this many bytes."""
    barriers_per_sm: int | None = None
    """None where they never limit the blocks."""
    cluster_blocks: int = 1
    """The most that `num_ctas` may be. Only the data-centre parts go past the portable 8."""
    best_matrix_instruction: str | None = None
    """Where there is a better one than `mma`."""
    tensor_memory_columns: int = 0
    max_grid: tuple[int, int, int] = (2**31 - 1, 65_535, 65_535)

    @property
    def capability(self) -> tuple[int, int]:
        """What `torch.cuda.get_device_capability` gives: (9, 0), and (9, 4) for gfx942."""
        return divmod(int(self.name[3:] if self.backend == "cuda" else self.name[3:-1]), 10)

    @property
    def parameter_bytes(self) -> int:
        """The most that a kernel's arguments may take together."""
        return 32_764 if self.backend == "cuda" else 4 * KIB

    @property
    def backend(self) -> str:
        return "cuda" if self.name.startswith("sm_") else "hip"

    @property
    def arch(self) -> int | str:
        """The architecture as Triton spells it: 90, or "gfx942"."""
        return int(self.name.removeprefix("sm_")) if self.backend == "cuda" else self.name


# Of all the rates, only the H100's for DRAM and tensor cores were measured.
TARGETS = (
    Target(
        "sm_80",
        ("a100", "a30"),
        Card("NVIDIA A100-SXM4-80GB", 108, 80, 40, Rates(1800, 4000, 1.41, 290)),
        shared_per_sm=164 * KIB,
        shared_per_block=163 * KIB,
        warps_per_sm=64,
        blocks_per_sm=32,
    ),
    Target(
        "sm_86",
        ("a10", "a40", "rtx3090"),
        Card("NVIDIA A10", 72, 24, 6, Rates(520, 1600, 1.7, 110)),
        shared_per_sm=100 * KIB,
        shared_per_block=99 * KIB,
        warps_per_sm=48,
        blocks_per_sm=16,
    ),
    Target(
        "sm_89",
        ("l4", "l40s", "rtx4090"),
        Card("NVIDIA GeForce RTX 4090", 128, 24, 72, Rates(920, 4500, 2.5, 165)),
        shared_per_sm=100 * KIB,
        shared_per_block=99 * KIB,
        warps_per_sm=48,
        blocks_per_sm=24,
    ),
    Target(
        "sm_90",
        ("h100", "h200"),
        Card("NVIDIA H100 80GB HBM3", 132, 80, 50, Rates(3000, 5500, 1.75, 770)),
        shared_per_sm=228 * KIB,
        shared_per_block=227 * KIB,
        warps_per_sm=64,
        blocks_per_sm=32,
        barriers_per_sm=64,
        cluster_blocks=16,
        best_matrix_instruction="wgmma",
    ),
    Target(
        "sm_100",
        ("b200",),
        Card("NVIDIA B200", 148, 180, 126, Rates(7000, 12000, 1.85, 1600)),
        shared_per_sm=228 * KIB,
        shared_per_block=227 * KIB,
        warps_per_sm=64,
        blocks_per_sm=32,
        barriers_per_sm=64,
        cluster_blocks=16,
        best_matrix_instruction="tcgen05",
        tensor_memory_columns=512,
    ),
    Target(
        "sm_120",
        ("rtx5090",),
        Card("NVIDIA GeForce RTX 5090", 170, 32, 96, Rates(1600, 7000, 2.4, 210)),
        shared_per_sm=100 * KIB,
        shared_per_block=99 * KIB,
        warps_per_sm=48,
        blocks_per_sm=24,
        barriers_per_sm=24,
        cluster_blocks=8,
    ),
    Target(
        "gfx942",
        ("mi300x", "mi325x"),
        Card("AMD Instinct MI300X", 304, 192, 4, Rates(4200, 15000, 2.1, 650)),
        shared_per_sm=64 * KIB,
        shared_per_block=64 * KIB,
        warps_per_sm=32,
        blocks_per_sm=32,
        registers_per_sm=131_072,
        warp_size=64,
        shared_granule=512,
    ),
    Target(
        "gfx950",
        ("mi350x", "mi355x"),
        Card("AMD Instinct MI355X", 256, 288, 4, Rates(6400, 18000, 2.4, 1500)),
        shared_per_sm=160 * KIB,
        shared_per_block=160 * KIB,
        warps_per_sm=32,
        blocks_per_sm=32,
        registers_per_sm=131_072,
        warp_size=64,
        shared_granule=1280,
    ),
)


def target_named(name: str) -> Target:
    """Find a target by architecture ("sm_90", "sm90") or by product ("H100", "RTX 4090")."""
    for target in TARGETS:
        if _plain(name) in (_plain(target.name), *target.products):
            return target
    known = ", ".join(f"{target.name} ({', '.join(target.products)})" for target in TARGETS)
    raise InputError(f"Unknown target {name!r}. The known ones are: {known}.")


def targets_named(names: Iterable[str] | None) -> list[Target]:
    """Each target once, in the order given. A name may be a list with commas; none means all."""
    parts = [part for name in names or ["all"] for part in name.split(",")]
    found = (TARGETS if _plain(part) == "all" else [target_named(part)] for part in parts)
    return list(dict.fromkeys(target for some in found for target in some))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
