"""What the host and the GPU did, and when, whichever tool saw it."""

from dataclasses import dataclass


@dataclass
class Timeline:
    device: str | None = None
