"""Constants that kernels read from device memory."""

from collections.abc import Callable
from typing import Any

import torch

# Never emptied: a CUDA graph may hold their addresses.
TABLES: dict[tuple, torch.Tensor] = {}


def cached_table(make: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """`make(*args)`, computed once for all streams."""
    table = TABLES.get((make, args))
    if table is None:
        with torch.inference_mode(False):
            table = make(*args)
        if table.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                return table  # It is filled only when the graph runs.
            torch.cuda.current_stream(table.device).synchronize()
        TABLES[make, args] = table
    return table
