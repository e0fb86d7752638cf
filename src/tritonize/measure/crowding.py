"""Notice when this process's threads wait for a core, which spoils a measurement on the CPU.

PyTorch's threads meet at the end of every op. One that is kept off its core holds up the others
for a slice of the scheduler, which is milliseconds however small the op is.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tritonize.records.measurement import CROWDED_CORES

_THREADS = Path("/proc/self/task")
_MOST_WAITING = 0.15
"""Of any one thread, over the time in which the busiest has work."""


@contextlib.contextmanager
def watching_cores(threads: Path = _THREADS) -> Iterator[list[str]]:
    """Yields a list, which holds a note once the block ends if the cores were crowded."""
    notes: list[str] = []
    before = _nanoseconds(threads)
    yield notes
    busy = waiting = 0
    for thread, (ran, waited) in _nanoseconds(threads).items():
        ran_before, waited_before = before.get(thread, (0, 0))
        busy = max(busy, ran - ran_before + waited - waited_before)
        waiting = max(waiting, waited - waited_before)
    if waiting > _MOST_WAITING * busy:
        notes.append(
            f"{CROWDED_CORES} {waiting / busy:.0%} of the time, so these times may be far too "
            "long. Measure again on an idle machine."
        )


def _nanoseconds(threads: Path) -> dict[str, tuple[int, int]]:
    """Of each thread, on a core and in the queue for one. Empty where Linux does not count them."""
    found = {}
    for file in threads.glob("*/schedstat"):
        with contextlib.suppress(OSError, ValueError):  # The thread has just ended.
            ran, waited = map(int, file.read_text().split()[:2])
            found[file.parent.name] = ran, waited
    return found
