"""Open and close windows on the main thread, since the profiler's host side is thread-local.

A thread of ours only watches. When something is due, it has a signal handler run.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import stacks
from .windows import LONGEST_SECONDS, REST_SECONDS, Shelf, Window, rank

SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM + 3) - 3
TICK_SECONDS = 0.01

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Recorder:
    def __init__(self, torch: Any, folder: str, main: int) -> None:
        self._torch, self.main, self._pid = torch, main, os.getpid()
        self.shelf = Shelf(folder)
        self.window: Window | None = None
        self.busy = self.ever_opened = self._over = False
        self.aside = 0
        """How many of the program's own profilers are alive."""
        self.unsaved: Any = None
        """The last of those, if the program has not written its trace."""
        built = torch.version.cuda or getattr(torch.version, "hip", None)
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        self._gpu = bool(built) and not hidden and any(map(os.path.exists, _GPU_FILES))
        self._asked = 0.0
        atexit.register(self.finish)
        _thread.start_new_thread(self._watch, ())

    def act(self, frame: FrameType | None) -> None:
        """Do what is due, if this is a safe moment. Only on the main thread."""
        self._asked = 0.0
        if self.busy or self._over or frame is None or os.getpid() != self._pid:
            return
        window, obstacle = self.window, stacks.outermost_obstacle(frame)
        if not self._is_due():
            if window and not obstacle and window.lines.is_new(frame):
                window.lines.start(frame)
        elif obstacle is None:
            with self.working():
                self._turn(frame)
        elif stacks.is_starting_up(frame):
            return
        elif window and time.time() > window.deadline + LONGEST_SECONDS:
            # The whole loop is inside one compiled call. Stopping for good is safe anywhere.
            with self.working():
                self._torch.compiler.disable(self.close)(whole=True)
                self.shelf.write(done=True)
        else:
            self._act_after(obstacle)

    def close(self, whole: bool) -> None:
        window, self.window = self.window, None
        if window:
            window.close()
            self.shelf.add(window, whole)

    def stand_aside(self) -> None:
        """Only one profiler can run, and the program's own comes first."""
        self.aside += 1
        if _thread.get_ident() == self.main:
            with self.working():
                self.close(whole=False)
        deadline = time.time() + LONGEST_SECONDS
        while (self.window or self.busy) and time.time() < deadline:
            time.sleep(TICK_SECONDS)

    def come_back(self) -> None:
        self.aside = max(0, self.aside - 1)
        self.shelf.next_start = time.time() + 2 * REST_SECONDS

    def finish(self) -> None:
        if os.getpid() != self._pid or self._over or _thread.get_ident() != self.main:
            return
        with self.working():
            self.close(whole=False)
            if self.unsaved is not None and not self.aside:
                self.unsaved.export_chrome_trace(self.shelf.scratch)
                self.shelf.add_theirs(self.shelf.scratch)
        self._over = True
        with contextlib.suppress(OSError):
            self.shelf.write(exited=True)

    def leave_child(self) -> None:
        """After a fork: a loader's worker should not pay for a trace that nobody will read."""
        self._over = True
        if self.window:
            self.window.lines.stop()
            with contextlib.suppress(Exception), _silence():
                activities = [self._torch.profiler.ProfilerActivity.CPU]
                self.window.profile.toggle_collection_dynamic(False, activities)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """No failure of ours reaches the program."""
        self.busy = True
        try:
            yield
        except Exception as error:
            self._over = True
            with contextlib.suppress(OSError):
                self.shelf.write(error=f"{type(error).__name__}: {error}")
        finally:
            self.busy = False

    def _turn(self, frame: FrameType) -> None:
        cuda = self._torch.cuda
        if self._gpu and cuda.is_current_stream_capturing():
            return
        self.close(whole=True)
        if not self._is_due():
            return
        if self._gpu and self.ever_opened:
            cuda.synchronize()  # Kernels that were launched before a window would look like idling.
        if not self.ever_opened:
            atexit.register(self.finish)  # Again, to come before what the program has registered.
        self.ever_opened, shelf = True, self.shelf
        self.window = Window(self._torch, self._gpu, float("inf"))
        start = shelf.next_start if rank() is not None and shelf.next_start else self.window.began
        self.window.deadline = max(start, self.window.began - REST_SECONDS) + shelf.next_seconds
        self.window.lines.start(frame)

    def _is_due(self) -> bool:
        if window := self.window:
            return bool(self.aside) or window.is_due()
        if self.aside or self.shelf.state["done"] or time.time() < self.shelf.next_start:
            return False
        if self._gpu:
            # Starting sooner would start CUDA: that breaks forks, and fixes the visible devices.
            return bool(self._torch.cuda.is_initialized())
        return rank() is not None or not _is_helper()

    def _act_after(self, call: FrameType) -> None:
        """A program may spend nearly all its time in such calls, so asking again would not do."""
        if self.window:
            self.window.lines.stop()
        if sys.gettrace() is not None:
            return

        def returned(frame: FrameType, event: str, arg: Any) -> None:
            if sys.gettrace() is _trace_nothing and event == "line":
                sys.settrace(None)
                self.act(frame)

        for frame in stacks.frames(call.f_back):
            frame.f_trace = returned
        sys.settrace(_trace_nothing)

    def _watch(self) -> None:
        while not (self._over or self.shelf.state["done"]):
            time.sleep(TICK_SECONDS if self.ever_opened or _is_helper() else TICK_SECONDS / 5)
            if not self.busy:
                self._look(sys._current_frames().get(self.main))

    def _look(self, frame: FrameType | None) -> None:
        window = self.window
        starting = window is not None and stacks.is_starting_up(frame)
        rank()
        if window:
            window.samples += 1
            window.starting_samples += starting
        new_code = window and not starting and window.lines.is_new(frame)
        if frame is None or not (new_code or self._is_due()):
            return
        if not callable(signal.getsignal(SIGNAL)):
            return
        self._asked = self._asked or time.time()
        stuck = time.time() - self._asked > TICK_SECONDS and stacks.is_waiting(frame)
        if stuck or sys.version_info[:2] < (3, 10):
            signal.pthread_kill(self.main, SIGNAL)
        else:
            _thread.interrupt_main(SIGNAL)  # type: ignore[arg-type]  # It breaks no system call.


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """C++ warns straight to stderr. Only safe where no other thread runs."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _trace_nothing(frame: FrameType, event: str, arg: Any) -> None:
    return None


def _is_helper() -> bool:
    """A child of multiprocessing, such as a loader's worker, even while it is being spawned."""
    process = sys.modules.get("multiprocessing.process")
    if "--multiprocessing-fork" in getattr(sys, "orig_argv", sys.argv):
        return True
    forkserver = "multiprocessing.forkserver import main" in str(getattr(sys, "orig_argv", ""))
    return forkserver or getattr(process, "parent_process", lambda: None)() is not None
