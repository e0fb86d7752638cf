"""An object that lives in a worker, and whose methods are called from here."""

import itertools
import pkgutil
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tritonize.worker.worker import Worker

_hosted: dict[int, Any] = {}
_keys = itertools.count()


class Remote:
    """An instance of the class "package.module:Class", in a worker."""

    def __init__(self, worker: Worker, kind: str, needs: Sequence[str] = ()) -> None:
        """`needs` are modules that it would import later."""
        self.worker, self._kind, self._key = worker, kind, next(_keys)
        worker.preload(kind.partition(":")[0], *needs)

    def build(self, *args: Any) -> None:
        """Make a new instance in place of the last, without waiting for it."""
        self._args = args
        self.built = self.worker.submit(f"{__name__}:_build", self._key, self._kind, args, True)

    def revive(self) -> None:
        """Make it again if the worker has been replaced."""
        self.built = self.worker.submit(
            f"{__name__}:_build", self._key, self._kind, self._args, False
        )

    def submit(self, method: str, *args: Any, timeout: float | None = None) -> Future[Any]:
        return self.worker.submit(f"{__name__}:_call", self._key, method, args, timeout=timeout)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        self.built.result()  # so that a failure to build is what the caller sees
        return self.submit(method, *args, timeout=timeout).result()

    def close(self) -> None:
        self.worker.close()
        _hosted.pop(self._key, None)


def _build(key: int, kind: str, args: tuple[Any, ...], anew: bool) -> None:
    if anew:
        _hosted.pop(key, None)
    if key not in _hosted:
        _hosted[key] = pkgutil.resolve_name(kind)(*args)


def _call(key: int, method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_hosted[key], method)(*args)
