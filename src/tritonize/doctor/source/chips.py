"""The rates and caches by which times are estimated."""

from dataclasses import dataclass

from tritonize.targets import KIB, Target

# Roughly what each target's card reaches: DRAM and L2 in GB/s, the clock in GHz, and 16-bit tensor
# cores in TFLOP/s. The H100's DRAM and tensor rates were measured. They only have to rank faults.
_RATES = {
    "sm_80": (1800, 4000, 1.41, 290),
    "sm_86": (520, 1600, 1.70, 110),
    "sm_89": (920, 4500, 2.50, 165),
    "sm_90": (3000, 5500, 1.75, 770),
    "sm_100": (7000, 12000, 1.85, 1600),
    "sm_120": (1600, 7000, 2.40, 210),
    "gfx942": (4200, 15000, 2.10, 650),
    "gfx950": (6400, 18000, 2.40, 1500),
}
_INFINITY_CACHE = 256 << 20


@dataclass(frozen=True)
class Chip:
    """Rates are per microsecond."""

    target: Target
    sms: int
    cache_bytes: int
    """The last cache before DRAM."""
    dram_bytes: float
    l2_bytes: float
    cycles: float
    tensor_flops: float

    def l1_capacity(self, shared_bytes: int) -> int:
        """NVIDIA's L1 is what shared memory leaves of their common array."""
        if self.target.backend == "hip":
            return 32 * KIB
        return self.target.shared_per_sm + 28 * KIB - shared_bytes


def chip_of(target: Target, sms: int | None = None, cache_bytes: int | None = None) -> Chip:
    """The target's usual card, or one with these SMs and this cache."""
    dram, l2, clock, tensor = _RATES[target.name]
    usual = _INFINITY_CACHE if target.backend == "hip" else target.card.l2_mib << 20
    sms = sms or target.card.sms
    tensor_flops = tensor * 1e6 * sms / target.card.sms
    return Chip(target, sms, cache_bytes or usual, dram * 1e3, l2 * 1e3, clock * 1e3, tensor_flops)
