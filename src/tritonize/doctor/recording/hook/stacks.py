"""What a thread's stack says: whose line is running, and whether a profiler may start or stop."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from types import FrameType

_STANDARD = os.path.dirname(os.__file__) + os.sep
_HOOK = os.path.dirname(__file__) + os.sep

_STARTING = (
    "<frozen importlib",
    "/torch/serialization.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/triton/compiler/",
    "/triton/testing.py",
)
_COMPILED = ("/torch/_dynamo/", "/torch/_inductor/", "/torch/_functorch/", "/torch/profiler/")
# Python that these call runs inside a range which C++ holds open, or on borrowed thread state.
_CALLING_BACK = ("/torch/autograd/", "/torch/_ops.py", "/torch/_library/", "/torch/jit/")
_WAITING = ("threading.py", "selectors.py")


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


@cache
def is_users(file: str) -> bool:
    """Libraries of models count: their lines are where an op is written."""
    standard = file.startswith(_STANDARD) and "-packages" not in file
    torchs = "-packages/torch/" in file or "-packages/triton/" in file
    return not (standard or torchs or file.startswith((_HOOK, "<frozen")))


def users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_starting_up(frame: FrameType | None) -> bool:
    """Importing, loading a checkpoint, compiling or autotuning."""
    return any(_has(each.f_code.co_filename, _STARTING) for each in frames(frame))


def outermost_obstacle(frame: FrameType) -> FrameType | None:
    """The call that must return before a profiler starts or stops on this thread."""
    found = None
    for each in frames(frame):
        file = each.f_code.co_filename
        calls_back = each is not frame and _has(file, _CALLING_BACK)
        in_profiler = file.endswith("/torch/autograd/profiler.py")
        if (
            calls_back
            or in_profiler
            or _has(file, _COMPILED)
            or each.f_code.co_name == "_lazy_init"
        ):
            found = each
    return found


def is_waiting(frame: FrameType) -> bool:
    """For another thread, in a call that only a real signal wakes."""
    file = frame.f_code.co_filename
    return file.startswith(_STANDARD) and file.endswith(_WAITING)


@cache
def _has(file: str, parts: tuple[str, ...]) -> bool:
    return any(part in file for part in parts)
