"""What `tune` measured, and what became of each entry of the file's table."""

from typing import Any, Literal

from pydantic import BaseModel

Config = dict[str, Any]
"""Whole numbers, unless someone added other settings by hand."""


class SizeTimes(BaseModel):
    """The device's time for one launch, in microseconds."""

    extents: tuple[int, ...]
    label: str = ""
    """For attention, the dtype and the mask."""
    device_us: float
    before_us: float
    """With what the file chose before."""
    default_us: float | None
    """None if the plan's default does not run on this GPU."""


class RetunedEntry(BaseModel):
    kernel: str
    size_class: tuple[bool | int, ...]
    action: Literal["added", "replaced", "kept"]
    config: Config
    """What the table now gives the plan. Empty is the plan's default."""
    previous: Config
    tried: int
    rejected: list[Config] = []
    """These would have been entered, but changed results, or failed in another call."""
    sizes: list[SizeTimes]


class Retuning(BaseModel):
    file: str
    gpu: str
    torch_version: str
    triton_version: str
    written: bool
    edited: bool
    """Whether the file holds changes that are not tritonize's."""
    entries: list[RetunedEntry]
    notes: list[str]
    seconds: float
