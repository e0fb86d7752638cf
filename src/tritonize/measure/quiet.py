"""Wait for the kernels that other tasks of a suite had queued before they were stopped."""

import os
import time

from tritonize.compat.torch_timing import hold_stream
from tritonize.measure import SUITE_PID
from tritonize.measure.timer import synchronize

_PROMPT_SECONDS = 700e-6
"""An empty kernel that takes longer has waited for another process's slice of the GPU."""
_IN_A_ROW = 6
_MOST_SECONDS = 1.5


def until_quiet() -> None:
    """Outside a suite, nothing is waited for."""
    prompt, deadline = 0, time.perf_counter() + _MOST_SECONDS
    while SUITE_PID in os.environ and prompt < _IN_A_ROW and time.perf_counter() < deadline:
        # Long enough for the GPU to turn to another process that has work.
        time.sleep(0.003)
        began = time.perf_counter()
        hold_stream(1)
        synchronize()
        prompt = prompt + 1 if time.perf_counter() - began < _PROMPT_SECONDS else 0
