"""The GPUs that kernels are compiled for, and what each allows. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass

from tritonize.errors import InputError

KIB = 1024
RESERVED_SHARED = KIB
"""The shared memory that NVIDIA's driver adds to every block."""


@dataclass(frozen=True)
class Card:
    """One product of an architecture."""

    name: str
    sms: int
    memory_gib: int
    l2_mib: int


_CARDS = {
    "sm_80": Card("NVIDIA A100-SXM4-80GB", 108, 80, 40),
    "sm_86": Card("NVIDIA A10", 72, 24, 6),
    "sm_89": Card("NVIDIA GeForce RTX 4090", 128, 24, 72),
    "sm_90": Card("NVIDIA H100 80GB HBM3", 132, 80, 50),
    "sm_100": Card("NVIDIA B200", 148, 180, 126),
    "sm_120": Card("NVIDIA GeForce RTX 5090", 170, 32, 96),
    "gfx942": Card("AMD Instinct MI300X", 304, 192, 4),
    "gfx950": Card("AMD Instinct MI355X", 256, 288, 4),
}


@dataclass(frozen=True)
class Target:
    """One GPU architecture. On AMD, read "compute unit" for SM and "wave" for warp."""

    name: str
    products: tuple[str, ...]
    shared_per_sm: int
    shared_per_block: int
    warps_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int = 65_536
    warp_size: int = 32
    threads_per_block: int = 1024
    tensor_memory_columns: int = 0
    max_grid: tuple[int, int, int] = (2**31 - 1, 65_535, 65_535)

    @property
    def card(self) -> "Card":
        """The product that answers when code asks about the device."""
        return _CARDS[self.name]

    @property
    def capability(self) -> tuple[int, int]:
        """What `torch.cuda.get_device_capability` gives: (9, 0), and (9, 4) for gfx942."""
        return divmod(int(self.name[3:] if self.backend == "cuda" else self.name[3:-1]), 10)

    @property
    def parameter_bytes(self) -> int:
        """The most that a kernel's arguments may take together."""
        return 32_764 if self.backend == "cuda" else 4 * KIB

    @property
    def cluster_blocks(self) -> int:
        """The most that `num_ctas` may be. Only the data-centre parts go past the portable 8."""
        return {"sm_90": 16, "sm_100": 16, "sm_120": 8}.get(self.name, 1)

    @property
    def backend(self) -> str:
        return "cuda" if self.name.startswith("sm_") else "hip"

    @property
    def arch(self) -> int | str:
        """The architecture as Triton spells it: 90, or "gfx942"."""
        return int(self.name.removeprefix("sm_")) if self.backend == "cuda" else self.name


TARGETS = (
    Target("sm_80", ("a100", "a30"), 164 * KIB, 163 * KIB, 64, 32),
    Target("sm_86", ("a10", "a40", "rtx3090"), 100 * KIB, 99 * KIB, 48, 16),
    Target("sm_89", ("l4", "l40s", "rtx4090"), 100 * KIB, 99 * KIB, 48, 24),
    Target("sm_90", ("h100", "h200"), 228 * KIB, 227 * KIB, 64, 32),
    Target("sm_100", ("b200",), 228 * KIB, 227 * KIB, 64, 32, tensor_memory_columns=512),
    Target("sm_120", ("rtx5090",), 100 * KIB, 99 * KIB, 48, 24),
    Target("gfx942", ("mi300x", "mi325x"), 64 * KIB, 64 * KIB, 32, 32, 131_072, warp_size=64),
    Target("gfx950", ("mi350x", "mi355x"), 160 * KIB, 160 * KIB, 32, 32, 131_072, warp_size=64),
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
