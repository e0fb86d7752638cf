"""One run of a program on the CPU, whichever tool saw it."""

from dataclasses import dataclass


@dataclass
class CpuRun:
    """None means not measured, never zero."""

    name: str
