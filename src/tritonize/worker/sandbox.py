"""Confine workers that run untrusted code, with bubblewrap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sandbox:
    env: Mapping[str, str]
    """For a Worker, or whatever starts one. Its children then start confined."""
    active: bool
    note: str
    """A sentence for the output: what is confined, or that nothing is, and why."""


def sandboxed(writable: Sequence[Path] = ()) -> Sandbox:
    return Sandbox({}, False, "The model's code runs without a sandbox.")
