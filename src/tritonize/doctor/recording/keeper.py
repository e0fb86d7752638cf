"""A script that runs one command, and ends all that it started. It needs only the standard library.

A process group is not enough: torchrun gives each rank a session of its own. So the keeper adopts
every orphan. It takes orders from a pipe that only tritonize holds, and however tritonize ends,
the pipe closes.

    keeper.py ORDERS_FD STATUS_FD COMMAND...
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

CLEAR = 0
"""The order to kill all but the command itself. Any other byte is a signal for its group."""

_PR_SET_CHILD_SUBREAPER = 36


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError, ValueError, IndexError):
            with open(f"/proc/{int(name)}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def reap() -> dict[int, int]:
    """The exit status of each child that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            ended[waited[0]] = os.waitstatus_to_exitcode(waited[1])
    return ended


def watch(leader: int, orders: int) -> int:
    while leader not in (ended := reap()):
        if not select.select([orders], [], [], 0.02)[0]:
            continue
        order = os.read(orders, 1)
        if not order:
            return -signal.SIGKILL
        if order[0] != CLEAR:
            send(-leader, order[0])
            continue
        for pid in set(descendants()) - {leader}:
            send(pid, signal.SIGKILL)
    return ended[leader]


def sweep(leader: int) -> None:
    send(-leader, signal.SIGKILL)
    # A process that is stuck in the driver cannot be killed.
    deadline = time.monotonic() + 5
    while (left := descendants()) and time.monotonic() < deadline:
        for pid in left:
            send(pid, signal.SIGKILL)
        time.sleep(0.01)
        reap()


def main(orders: int, status: int, command: list[str]) -> None:
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Handled rather than ignored, so that the command gets the defaults.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        process = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        os.write(status, f"{error.strerror}".encode())
        return
    try:
        ending = watch(process.pid, orders)
    finally:
        sweep(process.pid)
    with contextlib.suppress(BrokenPipeError):
        os.write(status, f"{ending}".encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
