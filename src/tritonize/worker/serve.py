"""The child's side: answer calls until the parent hangs up."""

import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import socket
import sys
from collections.abc import Callable
from typing import Any

from tritonize.collector import without_gc
from tritonize.problem.pickling import Pickler
from tritonize.worker.bubblewrap import Policy
from tritonize.worker.channel import Message, decode, encode, receive, send
from tritonize.worker.distrust import PlainPickler
from tritonize.worker.errors import WorkerError, as_failure


def resolve(function: Callable[..., Any] | str) -> Callable[..., Any]:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function


def preload(*modules: str) -> None:
    """Import them, and keep the collector off all that exists so far. Never after a user's code.

    It would take a third of the import's time, and as long again in a few later collections.
    """
    with without_gc():
        for module in modules:
            importlib.import_module(module)
        gc.freeze()


def main(descriptor: int) -> None:
    faulthandler.enable()  # so that a segfault prints the Python line where it happened
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    preload("torch")
    pickler = PlainPickler if Policy.VARIABLE in os.environ else Pickler
    with contextlib.suppress(EOFError, ConnectionError):
        send(channel, [])
        while True:
            send(channel, _answer(receive(channel), pickler))


def _answer(request: Message, pickler: type[Pickler]) -> Message:
    """The reply `(value, failure, healthy)` to a request `(function, args)`."""
    try:
        function, args = decode(request)
        return encode((resolve(function)(*args), None, _healthy()), pickler)
    except BaseException as error:
        failure = as_failure(error)
    healthy = _healthy()
    try:
        # In parts, since unpickling an exception calls its constructor with the wrong arguments.
        return encode((None, (type(failure), failure.args, vars(failure)), healthy))
    except Exception:
        plain = WorkerError("exception", str(failure))
        return encode((None, (WorkerError, plain.args, vars(plain)), healthy))


def _healthy() -> bool:
    """False once a kernel has broken the CUDA context, which only a new process mends."""
    torch = sys.modules["torch"]
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
