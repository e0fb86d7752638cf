"""Constants that kernels read from device memory."""

import concurrent.futures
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
        if table.get_device() >= 0:
            if torch.cuda.is_current_stream_capturing():
                return table  # It is filled only when the graph runs.
            stream = torch.cuda.current_stream(table.device)
            stream.synchronize()
            if stream.cuda_stream != 0:
                table = copied_out_of_pool(table)
        TABLES[make, args] = table
    return table


def copied_out_of_pool(table: torch.Tensor) -> torch.Tensor:
    """torch.compile warms up a CUDA graph on a side stream, in a pool where only results may stay.

    Only its own thread allocates from that pool.
    """
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        copy = other_thread.submit(table.clone).result()
    torch.cuda.default_stream(table.device).synchronize()
    return copy
