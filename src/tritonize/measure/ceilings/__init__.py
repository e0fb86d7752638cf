"""The best that a device can do: measured on it, and kept on disk."""

import torch

from tritonize.measure.ceilings import cpu, gpu
from tritonize.measure.ceilings.gpu import copy_bandwidth
from tritonize.measure.ceilings.store import remembered
from tritonize.records.roofline import Ceilings

__all__ = ["ceilings", "copy_bandwidth"]


def ceilings(device: torch.device, *, refresh: bool = False) -> Ceilings:
    """`refresh` measures again and forgets earlier figures.

    Call this outside any torch function or dispatch mode, whose overhead would be measured too.
    """
    probes = gpu if device.type == "cuda" else cpu

    def measure() -> Ceilings:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return probes.measure(device)

    return remembered({**probes.identity(device), "torch": torch.__version__}, measure, refresh)
