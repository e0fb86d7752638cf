"""The GPUs that kernels are compiled for, and what each allows. Nothing here imports torch."""

from dataclasses import dataclass

from tritonize.errors import InputError

KIB = 1024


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


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
