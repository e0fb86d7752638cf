"""What a suite's task needs in order to share a GPU with others. Outside a suite it is inert."""

import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

heavy: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "heavy", default=contextlib.nullcontext
)
"""Entered around work that takes much of the GPU's memory for a moment, and is not timed."""

SPARE_BYTES = "TRITONIZE_JUDGE_BYTES"
"""The variable that says how much of the GPU's memory the reference may take in such a moment."""

_LONGEST_STEP = 0.5


class Patience:
    """Seconds that pass only while this process runs. Ask it several times a second."""

    def __init__(self, seconds: float | None) -> None:
        self._left, self._last = seconds, time.monotonic()

    @property
    def over(self) -> bool:
        if self._left is None:
            return False
        now = time.monotonic()
        self._left -= min(now - self._last, _LONGEST_STEP)
        self._last = now
        return self._left < 0
