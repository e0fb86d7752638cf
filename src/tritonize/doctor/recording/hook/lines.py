"""Note which of the user's lines runs when, cheaply enough to leave the timeline true.

The profiler's `with_stack` slows every Python call, enough to starve a GPU, and names only
functions. Here tracing is on while it meets new lines, and goes off when they only repeat. Ops
that run later are known by their likeness to those that were seen.
"""

from __future__ import annotations

import sys
import time
from types import CodeType, FrameType
from typing import Any

from .stacks import frames, is_users, users_frame

PATIENCE = 3000
"""What tracing may cost with no new line met, in calls. A line counts as `_LINE_COST` of them."""
MAX_NOTES = 100_000

_LINE_COST = 10


class Lines:
    def __init__(self) -> None:
        self.on = False
        self._notes: list[tuple[int, CodeType | None, int]] = []
        self._seen: set[tuple[CodeType, int]] = set()
        self._left = 0
        self._on_call, self._on_line = self._call, self._line

    def is_new(self, frame: FrameType | None) -> bool:
        frame = users_frame(frame)
        if self.on or frame is None or len(self._notes) > MAX_NOTES:
            return False
        return (frame.f_code, frame.f_lineno) not in self._seen

    def start(self, frame: FrameType | None) -> None:
        if sys.gettrace() is not None:  # A debugger, or coverage.
            return
        self.on, self._left = True, PATIENCE
        for each in frames(frame):
            if is_users(each.f_code.co_filename):
                each.f_trace = self._on_line
        self._note(users_frame(frame))
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() is self._on_call:
            sys.settrace(None)
        if self.on:
            self.on = False
            self._note(None)

    def notes(self) -> list[tuple[int, str | None]]:
        """From each time on, in ns, the frame that ran, as the profiler would name it."""
        return [
            (when, code and f"{code.co_filename}({line}): {code.co_name}")
            for when, code, line in self._notes
        ]

    def _call(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._left -= 1
        if self._left < 0:
            self.stop()
        return self._on_line if self.on and is_users(frame.f_code.co_filename) else None

    def _line(self, frame: FrameType, event: str, arg: Any) -> None:
        if not self.on:
            return
        self._left -= _LINE_COST
        self._note(users_frame(frame.f_back) if event == "return" else frame)
        if self._left < 0 or len(self._notes) > MAX_NOTES:
            self.stop()

    def _note(self, frame: FrameType | None) -> None:
        if frame is None:
            self._notes.append((time.time_ns(), None, 0))
            return
        place = frame.f_code, frame.f_lineno
        if place not in self._seen:
            self._seen.add(place)
            self._left = PATIENCE
        self._notes.append((time.time_ns(), *place))
