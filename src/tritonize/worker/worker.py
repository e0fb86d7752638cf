"""The parent's side: a queue of calls, and a child that is replaced when it dies."""

import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from tritonize.errors import TritonizeError
from tritonize.worker import distrust
from tritonize.worker.bubblewrap import Policy
from tritonize.worker.channel import Message, decode, encode
from tritonize.worker.errors import WorkerError, as_failure
from tritonize.worker.futures import Interruptible
from tritonize.worker.limits import Limits
from tritonize.worker.process import Child
from tritonize.worker.serve import resolve

Function = Callable[..., Any] | str
"""A function, or "package.module:function", which only the child has to import."""


class Worker:
    """Runs calls one after another in a child process, whose module state lasts between calls.

    The child starts at once and imports torch while the caller goes on; `env` is added to its
    environment, from which secrets are left out. A call raises the TritonizeError that it raised
    in the child, or else WorkerError.
    After a crash, an exit, a timeout or a broken CUDA context the next call gets a fresh child.

    With the `env` of a sandbox the child is confined, and may answer only with plain data.

    With `isolate=False` each call runs in this process when it is submitted, with no time limit.
    """

    def __init__(self, env: Mapping[str, str] | None = None, isolate: bool = True) -> None:
        self.env = dict(env or {})
        self.isolate = isolate
        self.confined = isolate and Policy.VARIABLE in self.env
        self.limits = Limits()
        """May be replaced at any time, and holds from the next call on."""
        self._closed = self._used = False
        self._lock = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Message, float | None] | None]
        self._calls = queue.SimpleQueue()
        if isolate:
            self._child = Child(self.env)
            # Not an executor: the interpreter would wait at exit for a call that hangs.
            self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
            self._dispatcher.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def preload(self, *modules: str) -> None:
        """Import these the quick way, which only a child that has had no call yet can do."""
        if self.isolate and not self._used:
            self.submit("tritonize.worker.serve:preload", *modules)

    def call(self, function: Function, *args: Any, timeout: float | None = None) -> Any:
        """`function(*args)`. The timeout, in seconds, leaves out start-up and earlier calls."""
        future = self.submit(function, *args, timeout=timeout)
        try:
            return future.result()
        except KeyboardInterrupt:
            if not future.cancel() and not future.done():
                self._child.kill()
            raise

    def submit(self, function: Function, *args: Any, timeout: float | None = None) -> Future[Any]:
        """Queue a call, and return without waiting for it."""
        if self._closed:
            raise RuntimeError("this worker is closed")
        future: Future[Any] = Interruptible()
        self._used = True
        if self.isolate:
            self._calls.put((future, encode((function, args)), timeout))
        else:
            self._run_here(future, function, args)
        return future

    def close(self) -> None:
        """End the child and all that it started. Calls that have not begun are cancelled."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self.isolate:
            self._child.kill()
            self._calls.put(None)
            self._dispatcher.join()
            self._child.close()

    def _dispatch(self) -> None:
        while (call := self._calls.get()) is not None:
            future, request, timeout = call
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._run_there(request, timeout))
                except BaseException as error:
                    future.set_exception(as_failure(error))
            del call, future, request  # they may hold gigabytes

    def _run_there(self, request: Message, timeout: float | None) -> Any:
        with self._lock:
            if not self._closed and not self._child.alive:
                self._child.close()
                self._child = Child(self.env)
        value, failure, healthy = self._answer(request, timeout)
        if not healthy:
            self._child.kill()
        if failure is None:
            return value
        kind, args, attributes = failure
        error: TritonizeError = kind.__new__(kind)
        error.args = args
        vars(error).update(attributes)
        if isinstance(error, WorkerError):
            error.output = error.output or self._child.output
            error.add_note(error.traceback)
        raise error

    def _answer(self, request: Message, timeout: float | None) -> Any:
        if not self.confined:
            return decode(self._child.exchange(request, timeout, self.limits))
        try:
            head, *buffers = self._child.exchange(request, timeout, self.limits) or [b""]
            match answer := distrust.loads(head, buffers):
                case (_, None, bool()):
                    return answer
                case (None, (type() as kind, tuple(), dict()), bool()):
                    if issubclass(kind, TritonizeError):
                        return answer
            raise distrust.RefusedError("it is no answer to a call")
        except distrust.RefusedError as error:
            self._child.kill()
            cause = f"the worker's answer was refused, since {error}"
            raise WorkerError("crash", cause, output=self._child.output) from None

    def _run_here(self, future: Future[Any], function: Function, args: tuple[Any, ...]) -> None:
        before = {name: os.environ.get(name) for name in self.env}
        os.environ.update(self.env)
        try:
            future.set_result(resolve(function)(*args))
        except (Exception, SystemExit) as error:
            failure = as_failure(error)
            if failure is not error:
                failure.__cause__ = error
            future.set_exception(failure)
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
