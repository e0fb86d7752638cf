"""How many blocks of a kernel an SM holds at once, and what keeps it from holding more."""

from dataclasses import dataclass

from tritonize.launches.binary import Binary
from tritonize.targets import RESERVED_SHARED, Target

_PARTITIONS = 4
"""An SM's registers are divided among four schedulers, and a CU's among four SIMDs."""


@dataclass(frozen=True)
class Occupancy:
    blocks: int
    share: float
    limiters: list[str]


def occupancy_of(binary: Binary, target: Target) -> Occupancy:
    limits = block_limits(binary, target)
    blocks = min(limits.values())
    limiters = [name for name, limit in limits.items() if limit == blocks]
    warps = -(-binary.threads // target.warp_size)
    return Occupancy(blocks, blocks * warps / target.warps_per_sm, limiters)


def block_limits(binary: Binary, target: Target) -> dict[str, int]:
    """The blocks an SM that each resource allows."""
    warps = -(-binary.threads // target.warp_size)
    limits = {"warps": target.warps_per_sm // warps}
    if binary.threads > target.threads_per_block:
        limits["warps"] = 0
    limits |= (_nvidia_limits if target.backend == "cuda" else _amd_limits)(binary, warps, target)
    limits["blocks"] = target.blocks_per_sm
    return limits


def _nvidia_limits(binary: Binary, warps: int, target: Target) -> dict[str, int]:
    """As in the CUDA toolkit's cuda_occupancy.h, which knows nothing of tensor memory."""
    per_warp = _rounded_up(binary.registers * target.warp_size, 256)
    allocated = _rounded_up(binary.shared_bytes + RESERVED_SHARED, target.shared_granule)
    limits = {
        "registers": target.registers_per_sm // _PARTITIONS // per_warp * _PARTITIONS // warps,
        "shared": target.shared_per_sm // allocated,
    }
    if binary.tensor_memory_columns:
        limits["tmem"] = target.tensor_memory_columns // binary.tensor_memory_columns
    if binary.barriers and target.barriers_per_sm:
        limits["barriers"] = target.barriers_per_sm // binary.barriers
    return limits


def _amd_limits(binary: Binary, waves: int, target: Target) -> dict[str, int]:
    """As in LLVM's AMDGPU back end: a lane has 512 registers, given out in eights."""
    per_simd = 512 // _rounded_up(binary.registers, 8)
    if binary.scalar_registers > 100:
        per_simd = min(per_simd, 7)
    limits = {"registers": per_simd * _PARTITIONS // waves}
    if binary.shared_bytes:
        allocated = _rounded_up(binary.shared_bytes, target.shared_granule)
        limits["shared"] = target.shared_per_sm // allocated
    return limits


def _rounded_up(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit
