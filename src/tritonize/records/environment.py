"""What a machine has, and what it lacks."""

from typing import Literal

from pydantic import BaseModel


class Gpu(BaseModel):
    name: str
    architecture: str | None = None
    """As a target is named: "sm_90", or "gfx942"."""
    memory_bytes: int | None = None


class Finding(BaseModel):
    """The answer to one question."""

    name: str
    state: Literal["ok", "gap", "skipped"]
    """It is skipped where there is nothing to ask, or another gap stands in the way."""
    detail: str
    advice: str | None = None
    """One line. Every gap has it."""


class Tool(Finding):
    """A program, or one ability of it. It is `ok` only if it was tried and worked."""

    path: str | None = None
    version: str | None = None

    @property
    def usable(self) -> bool:
        return self.state == "ok"


class Environment(BaseModel):
    versions: dict[str, str | None]
    gpus: list[Gpu]
    checks: list[Finding]
    tools: list[Tool]
    extras: list[Finding]
