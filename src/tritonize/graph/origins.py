"""Find the user's statement and variable names behind an op."""

import ast
import functools
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tritonize.graph.nodes import Origin
from tritonize.problem.errors import is_user_file


class Origins:
    def __init__(self) -> None:
        self._outside = set(_stack())
        self._frames: dict[FrameType, None] = {}
        self._known: dict[tuple[FrameType, int], Origin] = {}

    def current(self) -> Origin | None:
        """The innermost statement of the user's code that is running."""
        frames = [
            frame
            for frame in _stack()
            if frame not in self._outside and is_user_file(frame.f_code.co_filename)
        ]
        self._frames.update(dict.fromkeys(frames))
        if not frames:
            return None
        frame = frames[0]
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        line, text = _statement(source, frame.f_lineno)
        origin = self._known.get((frame, line))
        if origin is None or not self._same_turn(frame, line):
            order = max((known.order for known in self._known.values()), default=0) + 1
            origin = self._known[frame, line] = Origin(order, text)
        return origin

    def _same_turn(self, frame: FrameType, line: int) -> bool:
        """False once a loop has come back to this line from another."""
        order = self._known[frame, line].order
        return all(o.order <= order for (f, _), o in self._known.items() if f is frame)

    def variables(self) -> Iterator[tuple[str, Any]]:
        """The locals of the functions seen lately. One that has returned is read a last time."""
        running = set(_stack())
        for frame in list(self._frames):
            yield from list(frame.f_locals.items())
            if frame not in running:
                del self._frames[frame]


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


@functools.lru_cache(maxsize=1024)
def _statement(source: str, line: int) -> tuple[int, str]:
    """The first line and the text of the simple statement, or lambda, that covers `line`."""
    lines = source.split("\n")
    first = last = line
    for start, end in _spans(source):
        if start <= line <= end:
            first, last = start, end
    return first, textwrap.dedent("\n".join(lines[first - 1 : last])).strip()


@functools.lru_cache(maxsize=16)
def _spans(source: str) -> list[tuple[int, int]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    return [
        (node.lineno, node.end_lineno or node.lineno)
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda)
        or (isinstance(node, ast.stmt) and not hasattr(node, "body"))
    ]
