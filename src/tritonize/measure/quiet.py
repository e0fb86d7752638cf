"""Find whether another process has work on the GPU, from how soon an empty kernel returns."""

import os
import time

from tritonize.compat.torch_timing import hold_stream
from tritonize.measure import SUITE_PID
from tritonize.measure.timer import synchronize

_PROMPT_SECONDS = 700e-6
"""An empty kernel that takes longer has waited for another process's slice of the GPU."""
_IN_A_ROW = 6
_MOST_SECONDS = 1.5


def is_quiet() -> bool:
    return all(_is_prompt() for _ in range(_IN_A_ROW))


def until_quiet() -> None:
    """Wait for the kernels that other tasks of a suite had queued before they were stopped."""
    deadline = time.perf_counter() + _MOST_SECONDS
    while SUITE_PID in os.environ and time.perf_counter() < deadline:
        if is_quiet():
            return


def _is_prompt() -> bool:
    time.sleep(0.003)  # Long enough for the GPU to turn to another process that has work.
    began = time.perf_counter()
    hold_stream(1)
    synchronize()
    return time.perf_counter() - began < _PROMPT_SECONDS
