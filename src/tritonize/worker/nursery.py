"""Start workers by forking one process that has done their imports, and never starts CUDA.

Each problem of a suite has four workers, and importing is a good part of all that they do.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from tritonize.worker.bytecode import bytecode_environment
from tritonize.worker.gpu import gpu_is_likely
from tritonize.worker.limits import without_secrets

_ADDRESS = "TRITONIZE_NURSERY"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With this, a module that asks whether there is a GPU does not start CUDA."""
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_NUMBER = struct.Struct("<i")
_READY_SECONDS = 120.0
_NEVER_STARTED = 213
"""The status of a fork that could not report its id. Its parent then starts a process itself."""
_BOOTSTRAP = (
    "import sys; arguments = sys.argv[1:3]; sys.path[:] = sys.argv[3:]; del sys.argv[1:]; "
    "from tritonize.worker.nursery import serve; serve(*arguments)"
)


@contextlib.contextmanager
def nursery(preparations: Sequence[str], env: Mapping[str, str]) -> Iterator[bool]:
    """Meanwhile the workers of this process and its descendants are forks, if that works here.

    Each preparation is a module to import or a "module:function" to call. `env` is for those.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-"))
        address, ready = os.path.join(folder, "nursery"), False
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(128)
            inherited = without_secrets(os.environ) | bytecode_environment() | _ONE_THREAD
            arguments = str(listener.fileno()), ",".join(preparations), *sys.path
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**inherited, "PYTHONIOENCODING": "utf-8:backslashreplace", **env},
                pass_fds=[listener.fileno()],
                process_group=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout is not None
            if select.select([process.stdout], [], [], _READY_SECONDS)[0]:
                ready = process.stdout.readline() == b"ready\n"
        if ready:
            os.environ[_ADDRESS] = address
            stack.callback(os.environ.pop, _ADDRESS, None)
        yield ready


class Fork:
    """A worker from the nursery, with the part of `subprocess.Popen` that its parent uses."""

    def __init__(self, keeper: socket.socket, pid: int, output: int) -> None:
        self._keeper, self.pid, self.stdout = keeper, pid, os.fdopen(output, "rb")
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            # Only peeked at, since several threads may wait.
            watch = select.poll()
            watch.register(self._keeper, select.POLLIN)
            if not watch.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("worker", timeout or 0)
            status = self._keeper.recv(_NUMBER.size, socket.MSG_PEEK)
            self.returncode = _NUMBER.unpack(status)[0] if status else -signal.SIGKILL
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def __del__(self) -> None:
        self._keeper.close()


def forked(env: Mapping[str, str], channel: int, group: int) -> Fork | None:
    """A worker that answers on `channel`, in this process group. None if none can be had."""
    # Triton chooses between compiling and interpreting when it is imported.
    if _ADDRESS not in env or env.get("TRITON_INTERPRET", "0") != "0":
        return None
    keeper, (output, theirs) = socket.socket(socket.AF_UNIX), os.pipe()
    try:
        keeper.connect(env[_ADDRESS])
        request = json.dumps([dict(env), group, os.nice(0)]).encode()
        socket.send_fds(keeper, [_NUMBER.pack(len(request))], [channel, theirs])
        keeper.sendall(request)
        return Fork(keeper, _NUMBER.unpack(_read(keeper, _NUMBER.size))[0], output)
    except (OSError, EOFError):
        keeper.close()
        os.close(output)
        return None
    finally:
        os.close(theirs)


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise EOFError
        data += part
    return data


def serve(descriptor: str, preparations: str) -> None:
    """The nursery's side. It ends when its parent does."""
    listener, report = socket.socket(fileno=int(descriptor)), os.dup(1)
    os.dup2(2, 1)
    os.environ[_ASK_NVML] = "1"
    for name in ("tritonize.worker.serve", "torch", *filter(None, preparations.split(","))):
        with contextlib.suppress(Exception):  # A worker that needs it will say what is wrong.
            pkgutil.resolve_name(name)() if ":" in name else importlib.import_module(name)
    del os.environ[_ASK_NVML]
    gc.freeze()  # A fork that collects cycles would copy every page.
    if gpu_is_likely() and not _forks_have_cuda():
        return
    os.write(report, b"ready\n")
    os.close(report)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener.fileno()], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                _keep(connection)


def _forks_have_cuda() -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(int(sys.modules["torch"].zeros(1, device="cuda").item()))
    finally:
        os._exit(1)


def _keep(connection: socket.socket) -> NoReturn:
    """Start one worker, and report its id and later its exit status."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        size, (channel, output), _, _ = socket.recv_fds(connection, _NUMBER.size, 2)
        env, group, niceness = json.loads(_read(connection, _NUMBER.unpack(size)[0]))
        if not (pid := os.fork()):
            os.setpgid(0, group)  # First, so that the guard ends it whatever happens.
            connection.sendall(_NUMBER.pack(os.getpid()))
            connection.close()
            _work(env, niceness, channel, output)
        os.close(channel)
        os.close(output)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.sendall(_NUMBER.pack(status) * (status != _NEVER_STARTED))
    finally:
        os._exit(_NEVER_STARTED)


def _work(env: dict[str, str], niceness: int, channel: int, output: int) -> NoReturn:
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.environ.update(env)
        os.nice(max(niceness - os.nice(0), 0))
        if (threads := env.get("OMP_NUM_THREADS", "")).isdecimal():
            sys.modules["torch"].set_num_threads(max(int(threads), 1))
        sys.modules["tritonize.worker.serve"].main(channel)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
