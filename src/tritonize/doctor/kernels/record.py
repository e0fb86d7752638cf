"""One launch of a kernel, whichever tool saw it."""

from dataclasses import dataclass


@dataclass
class Kernel:
    """None means not measured, never zero."""

    name: str
    time_us: float | None = None
