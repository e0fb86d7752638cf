"""One stretch of profiling, and the choice of the stretch to keep.

Nobody knows how long a program will run, so it is recorded in short windows from its first use of
the GPU. The best so far is always on disk, with a `.state` file that describes it.
"""

from __future__ import annotations

import contextlib
import gc
import gzip
import json
import os
import sys
import time
from typing import Any

from .lines import Lines

FIRST_SECONDS, SHORTEST_SECONDS, LONGEST_SECONDS = 1.0, 0.25, 8.0
SKIP_SECONDS = 5.0
"""No window that starts sooner is the last."""
TARGET_BYTES = 16 << 20
MAX_GROWTH_BYTES = 256 << 20
"""A long window ends early if the process grows by this: it may have met a much faster loop."""
REST_SECONDS = 1.0
"""While a trace is written, loaders fill their queues and other ranks wait. That must pass."""
LOOP_EVENTS = 20
"""With fewer ops and kernels than this, a window saw no loop."""


class Window:
    def __init__(self, torch: Any, gpu: bool, deadline: float) -> None:
        self.deadline, self.lines = deadline, Lines()
        self.samples = self.starting_samples = 0
        self._torch, self._resident = torch, _resident_bytes()
        # Not torch.profiler's, which imports the compiler before the script has configured it.
        device = {"use_device": "cuda"} if gpu else {}
        self.profile = torch.autograd.profiler.profile(
            record_shapes=True, use_kineto=True, **device
        )
        self.profile.__enter__()
        self.began = self.ended = time.time()

    def is_due(self) -> bool:
        now = time.time()
        long = now - self.began > FIRST_SECONDS
        return now > self.deadline or (
            long and _resident_bytes() - self._resident > MAX_GROWTH_BYTES
        )

    def close(self) -> None:
        self.ended = time.time()
        self.lines.stop()
        # A range that ended in a later window would write into this one's freed memory.
        kind = self._torch.autograd.profiler.record_function
        for each in gc.get_referrers(kind):
            if type(each) is kind and each.record is not None:
                each.__exit__(None, None, None)
        self.profile.__exit__(None, None, None)


class Shelf:
    """The best trace of this process, and the plan for its next window."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._skip_seconds = float(os.environ.get("TRITONIZE_RECORD_SKIP") or SKIP_SECONDS)
        self._stem = os.path.join(folder, str(os.getpid()))
        self.scratch = self._stem + ".scratch"
        self.next_start, self.next_seconds = 0.0, FIRST_SECONDS
        self._first = self._score = 0.0
        self._loops = self._meetings = 0
        self._skipped = False
        self.state: dict[str, Any] = {"done": False}
        self.write()

    def write(self, **changes: Any) -> None:
        self.state.update(changes)
        with open(self._stem + ".new", "w") as file:
            json.dump(self.state, file)
        os.replace(self._stem + ".new", self._stem + ".state")

    def add(self, window: Window, whole: bool) -> None:
        """`whole` says that the program went on after it."""
        window.profile.export_chrome_trace(self.scratch)
        self._first = self._first or window.began
        size, seconds = os.path.getsize(self.scratch), window.ended - window.began
        after = window.began - self._first
        starting = window.starting_samples > 0.1 * window.samples
        if SKIP_SECONDS < self._skip_seconds <= after and not self._skipped:
            self._skipped, self._score = True, 0.0  # The user says that what came before is set-up.
        events = self._offer(
            0.1 if starting else 1.0,
            lines=window.lines.notes(),
            after_seconds=after,
            end_ns=int(window.ended * 1e9) if whole else None,
            warm=self._loops > 0 and not starting,
        )
        looping = events >= LOOP_EVENTS and not starting
        enough = size >= TARGET_BYTES / 4 or seconds >= 0.9 * LONGEST_SECONDS
        if looping and self._loops and enough and after >= self._skip_seconds:
            self.write(done=True)
        elif starting and after >= self._skip_seconds and size >= TARGET_BYTES / 4:
            # A program that does all its work inside an import never leaves start-up.
            self.write(done=after > self._skip_seconds + 600)
        self._loops += looping
        fitting = seconds * TARGET_BYTES / max(size, 1)
        longest = min(4 * seconds, LONGEST_SECONDS) if events else FIRST_SECONDS
        self.next_seconds = max(SHORTEST_SECONDS, min(fitting, longest))
        # No longer than needed: a short program could run its whole loop in the gap.
        stall = time.time() - window.ended
        rest = min(stall, REST_SECONDS) if rank() is None else REST_SECONDS
        rest = rest if looping else 0.0
        if self._skip_seconds > SKIP_SECONDS:
            rest = max(rest, self._first + self._skip_seconds - time.time())
        self.next_start = time.time() + rest
        if whole and rank() is not None:
            self._meet()

    def add_theirs(self, path: str) -> None:
        """A trace of the program's own profiler."""
        with open(path, "rb") as file:
            data = file.read()
        with open(self.scratch, "wb") as file:
            file.write(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
        self._offer(1.0, theirs=True)

    def _offer(self, weight: float, **about: Any) -> int:
        """Keep the scratch trace unless it shows much less than an earlier one."""
        with open(self.scratch, "rb") as file:
            data = file.read()
        events = data.count(b'"cpu_op"') + data.count(b'"kernel"')
        if events and events * weight >= self._score / 2:
            # Capped, so that one oversized window cannot outdo all that follow it.
            self._score = events * weight * min(1.0, TARGET_BYTES / len(data))
            os.replace(self.scratch, self._stem + ".trace")
            with open(self._stem + ".about", "w") as about_file:
                json.dump({**about, "rank": rank(), "events": events}, about_file)
            self.write(working=True)
        else:
            os.remove(self.scratch)
        return events

    def _meet(self) -> None:
        """Ranks record at one time, or each would see another's writing as slow communication."""
        self._meetings += 1
        job = "".join(filter(str.isalnum, os.environ.get("MASTER_PORT", "")))
        plan = os.path.join(self._folder, f"{job}-{self._meetings}.plan")
        with open(self._stem + ".new", "w") as file:
            json.dump([self.next_start, self.next_seconds], file)
        with contextlib.suppress(OSError):
            os.link(self._stem + ".new", plan)
        os.remove(self._stem + ".new")
        with contextlib.suppress(OSError), open(plan) as file:
            start, seconds = json.load(file)
            if start + seconds / 2 > time.time():
                self.next_start, self.next_seconds = start, seconds


_rank: list[int] = []


def rank() -> int | None:
    """Remembered, since a program destroys its process group before it exits."""
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        if not _rank and distributed and distributed.is_initialized():
            _rank.append(distributed.get_rank())
    return _rank[0] if _rank else None


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
