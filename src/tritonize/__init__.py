"""PyTorch code in; a readable, checked, tuned Triton file out, with the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from tritonize.errors import InputError, TritonizeError
from tritonize.runtime.bundle import BundleError, load_bundle
from tritonize.version import __version__ as __version__

if TYPE_CHECKING:
    from tritonize.api import Benched, Optimized, bench, check, optimize
    from tritonize.replay.graphed import graphed

__all__ = [
    "Benched",
    "BundleError",
    "InputError",
    "Optimized",
    "TritonizeError",
    "bench",
    "check",
    "graphed",
    "load_bundle",
    "optimize",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, since they import torch."""
    if name in ("backend", "ops", "testing"):
        return importlib.import_module(f"tritonize.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'tritonize' has no attribute {name!r}")
    home = "replay.graphed" if name == "graphed" else "api"
    return getattr(importlib.import_module(f"tritonize.{home}"), name)
