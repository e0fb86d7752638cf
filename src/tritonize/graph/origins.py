"""Find the user's statement and variable names behind an op."""

import ast
import contextlib
import contextvars
import functools
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tritonize.graph.nodes import Origin
from tritonize.problem.errors import is_user_file


@dataclass
class Narration:
    """Where the user's code is not running itself, whoever replays it says what it did."""

    origin: Origin | None = None
    variables: list[tuple[str, Any]] = field(default_factory=list)
    """Those assigned since they were last read."""

    def at(self, text: str) -> None:
        if text and (self.origin is None or self.origin.text != text):
            self.origin = Origin(self.origin.order + 1 if self.origin else 1, text)


_narration: contextvars.ContextVar[Narration | None] = contextvars.ContextVar("told", default=None)


@contextlib.contextmanager
def narrated(narration: Narration) -> Iterator[None]:
    """A capture that starts inside listens to `narration`, and does not look at the stack."""
    token = _narration.set(narration)
    try:
        yield
    finally:
        _narration.reset(token)


def statement_at(file: str, line: int) -> str:
    return _statement(_source(file), line)[1]


@functools.lru_cache(maxsize=64)
def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


class Origins:
    def __init__(self) -> None:
        self._narration = _narration.get()
        self._count = 0
        self._latest: dict[FrameType, Origin] = {}
        self._outside = set(_stack())
        self._frames: dict[FrameType, None] = {}
        self._known: dict[tuple[FrameType, int], Origin] = {}

    def current(self) -> Origin | None:
        """The innermost statement of the user's code that is running."""
        if self._narration:
            return self._narration.origin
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
        # A loop that has come back to this line from another runs it anew.
        if origin is None or origin is not self._latest[frame]:
            self._count += 1
            origin = self._known[frame, line] = self._latest[frame] = Origin(self._count, text)
        return origin

    def variables(self) -> Iterator[tuple[str, Any]]:
        """The locals of the functions seen lately. One that has returned is read a last time."""
        if self._narration:
            told, self._narration.variables = self._narration.variables, []
            yield from told
            return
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
