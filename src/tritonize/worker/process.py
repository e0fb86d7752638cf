"""One child process, from its start to the end of all that it started."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from tritonize.worker.bubblewrap import Cell, Policy
from tritonize.worker.bytecode import bytecode_environment
from tritonize.worker.channel import Message, receive, send
from tritonize.worker.errors import WorkerError
from tritonize.worker.limits import Limits, family_of, resident_bytes, without_secrets
from tritonize.worker.nursery import forked
from tritonize.worker.turns import Patience

TAIL_BYTES = 8192
START_SECONDS = 300.0
_FAMILY_SECONDS = 1.0
_DYING_SECONDS = 10.0

# Not multiprocessing's spawn, which would run the user's main script again.
_BOOTSTRAP = (
    "import sys; descriptor = int(sys.argv[1]); sys.path[:] = sys.argv[2:]; del sys.argv[1:]; "
    "from tritonize.worker.serve import main; main(descriptor)"
)
# The guard leads the child's process group and waits on a pipe that only the parent holds. However
# the parent ends, the pipe closes and the group dies, even if the child is stuck in native code.
GUARD = "trap '' HUP INT TERM; read _; kill -s KILL 0"


class Child:
    """A Python process that imports torch, then answers one request at a time."""

    def __init__(self, env: Mapping[str, str]) -> None:
        inherited = without_secrets(os.environ) | bytecode_environment()
        policy = Policy.asked_by(env)
        self._cell = cell = policy and Cell(policy)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=inherited,
            process_group=0,
        )
        self._channel, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), *map(str, sys.path)]
            command = [sys.executable, "-u", "-c", _BOOTSTRAP, *arguments]
            env = {**inherited, "PYTHONIOENCODING": "utf-8:backslashreplace", **env}
            fork = None if cell else forked(env, theirs.fileno(), self._guard.pid)
            self._process = fork or subprocess.Popen(
                cell.around(command) if cell else command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                pass_fds=[theirs.fileno(), *(cell.descriptors if cell else ())],
                process_group=self._guard.pid,
            )
        self._ready = False
        self._family, self._family_until = {self._process.pid}, 0.0
        self._killing = threading.Lock()
        self._tail = b""
        self._printed = 0
        self._reader = threading.Thread(target=self._keep_tail, daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace")

    def exchange(self, request: Message, timeout: float | None, limits: Limits) -> Message:
        """The reply to `request`. Without one, the child is ended and WorkerError says why."""
        limit: float | None = START_SECONDS
        try:
            if not self._ready:
                self._reply(limit, Limits())
                self._ready = True
            limit, self._printed = timeout, 0
            self._channel.settimeout(None)
            send(self._channel, request)
            return self._reply(limit, limits)
        except TimeoutError:
            self.kill()
            cause = f"no answer within {limit:g} s, so the worker was stopped"
            raise WorkerError("timeout", cause, output=self.output) from None
        except (EOFError, OSError):
            # The socket closes a moment before the exit status can be read.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.kill()
            raise self._death() from None

    def kill(self) -> None:
        """End the child and its descendants. Any thread may call this, at any time."""
        with self._killing:
            if self._guard.returncode is not None:
                return
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            self._guard.communicate()
            # A sandbox dies a moment after its keeper, and holds the GPU's memory until then.
            self._reader.join(_DYING_SECONDS if self._cell else 1)

    def close(self) -> None:
        """Kill the child and free its socket. No exchange may be in progress."""
        self.kill()
        self._channel.close()
        if self._cell:
            self._cell.close()

    def _reply(self, timeout: float | None, limits: Limits) -> Message:
        patience = Patience(timeout)
        with selectors.DefaultSelector() as selector:
            selector.register(self._channel, selectors.EVENT_READ)
            # Polled, since a process that the child forked holds the socket open after a crash.
            while not selector.select(0.05):
                if not self.alive:
                    raise EOFError
                if patience.over:
                    raise TimeoutError
                self._enforce(limits)
        self._enforce(limits)
        self._channel.settimeout(None if timeout is None else max(timeout, 1))
        return receive(self._channel, trusted=self._cell is None)

    def _enforce(self, limits: Limits) -> None:
        if limits.output_bytes and self._printed > limits.output_bytes:
            excess = f"printed more than {limits.output_bytes / 2**20:g} MiB"
        elif limits.memory_bytes and self._resident_bytes() > limits.memory_bytes:
            excess = f"took more than {limits.memory_bytes / 2**30:.3g} GiB of memory"
        else:
            return
        self.kill()
        raise WorkerError("limit", f"the worker {excess}, so it was stopped", output=self.output)

    def _resident_bytes(self) -> int:
        """In a sandbox the worker is a descendant of the process that was started."""
        if self._cell and time.monotonic() > self._family_until:
            self._family = family_of(self._process.pid)
            self._family_until = time.monotonic() + _FAMILY_SECONDS
        return max(map(resident_bytes, self._family))

    def _keep_tail(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self._tail = (self._tail + chunk)[-TAIL_BYTES:]
                self._printed += len(chunk)

    def _death(self) -> WorkerError:
        status, output = self._process.returncode, self.output
        who = "the worker" if self._ready else "the worker, while starting,"
        assert status is not None
        if self._cell and status - 128 in signal.valid_signals():
            status = 128 - status  # Bubblewrap reports a signal as a shell does.
        if status < 0:
            cause = f"{who} died of signal {-status} ({signal.strsignal(-status)})"
            if -status == signal.SIGKILL:
                cause += ", which usually means that the machine ran out of memory"
            elif -status == signal.SIGABRT and (said := _last_words(output)):
                cause += f" after printing: {said}"
            return WorkerError("crash", cause, output=output)
        cause = f"{who} exited with status {status}"
        if output.strip():
            cause += f" after printing: {output.strip().splitlines()[-1][-300:]}"
        return WorkerError("exit", cause, output=output)


def _last_words(output: str) -> str:
    """Why a library aborted. A Python traceback from the fault handler may follow that."""
    lines = output.partition("Fatal Python error")[0].strip().splitlines()
    reasons = [line for line in lines if "what():" in line] or lines
    return reasons[-1].strip()[-300:] if reasons else ""
