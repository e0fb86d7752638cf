"""The rates and caches by which times are estimated."""

from dataclasses import dataclass

from tritonize.targets import KIB, Target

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
    dram, l2, clock, tensor = target.card.rates
    usual = _INFINITY_CACHE if target.backend == "hip" else target.card.l2_mib << 20
    sms = sms or target.card.sms
    tensor_flops = tensor * 1e6 * sms / target.card.sms
    return Chip(target, sms, cache_bytes or usual, dram * 1e3, l2 * 1e3, clock * 1e3, tensor_flops)
