"""What a reference must cost, what a device can do, and the bound that follows."""

from typing import Literal

from tritonize.records.timing import Record

Bound = Literal["memory", "compute", "launch", "unknown"]
"""It is unknown if what was counted takes less than a launch, and something was not counted."""


class Costs(Record):
    """The work in one call of a reference, however it is implemented."""

    bytes_read: int
    """Each element of an argument or parameter that is used, once."""
    bytes_written: int
    """Each element of a result or of a changed argument, once."""
    flops: dict[str, int]
    """By the unit that does them, which is a key of `Ceilings.flops_per_s`."""
    uncounted: list[str] = []
    """The ops whose arithmetic is not in `flops`."""

    @property
    def compulsory_bytes(self) -> int:
        return self.bytes_read + self.bytes_written


class MemoryLevel(Record):
    name: str
    """"L1", "L2", "L3", or "memory" for the last."""
    bytes: int | None
    """Its size. None for the last."""
    gb_per_s: float


class ThreadScaling(Record):
    """What a CPU reaches on this many threads."""

    threads: int
    gb_per_s: float
    flops_per_s: float


class Ceilings(Record):
    """The best that one device was measured to do."""

    memory: list[MemoryLevel]
    """From the nearest cache to main memory, whose rate is that of a large copy."""
    flops_per_s: dict[str, float]
    """By unit: "fp32" and "fp64" for plain arithmetic, and "matmul fp32", "matmul tf32",
    "matmul fp16", "matmul bf16" and so on for matrix products."""
    launch_us: float
    """The time of a call that does next to nothing."""
    scaling: list[ThreadScaling] = []

    @property
    def copy_gb_per_s(self) -> float:
        return self.memory[-1].gb_per_s


class Roofline(Record):
    """The least time that each ceiling allows. The longest of the three is the bound."""

    costs: Costs
    ceilings: Ceilings
    level: str
    """The memory level that the bytes come from."""
    memory_us: float
    compute_us: float
    launch_us: float
    bound: Bound

    @property
    def floor_us(self) -> float:
        return max(self.memory_us, self.compute_us, self.launch_us)

    def share(self, microseconds: float) -> float | None:
        """How near a time comes to the bound, if one is known."""
        return None if self.bound == "unknown" else self.floor_us / microseconds
