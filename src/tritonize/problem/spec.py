"""Where a problem or a candidate comes from. These travel to workers, and need no torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The modes that belong to a problem, and mean the same in every command."""

    tf32: bool = False
    autocast: str | None = None
    """A torch dtype's name: "bfloat16" or "float16"."""
    eval: bool = False


@dataclass(frozen=True)
class ProblemSpec:
    """A reference in a file (`path`, perhaps `name`), or a pickled live callable with its inputs."""

    path: Path | None = None
    name: str | None = None
    inputs: tuple[str, ...] = ()
    """The `--input` values, which replace `get_inputs()`."""
    live: bytes | None = None
    settings: Settings = Settings()


@dataclass(frozen=True)
class CandidateSpec:
    """An implementation in a file."""

    path: Path
    name: str | None = None
