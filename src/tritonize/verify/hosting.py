"""An object that lives in a worker, and whose methods are called from here."""

import itertools
import pkgutil
from concurrent.futures import Future
from typing import Any

from tritonize.worker import Worker

_hosted: dict[int, Any] = {}
_keys = itertools.count()


class Remote:
    """Builds `kind(*args)` in a worker at once, and again whenever the worker has been replaced."""

    def __init__(self, worker: Worker, kind: str, *args: Any) -> None:
        self.worker, self._key, self._recipe = worker, next(_keys), (kind, args)
        self.revive()

    def revive(self) -> None:
        self.built = self.worker.submit(f"{__name__}:_build", self._key, *self._recipe)

    def submit(self, method: str, *args: Any, timeout: float | None = None) -> Future[Any]:
        return self.worker.submit(f"{__name__}:_call", self._key, method, args, timeout=timeout)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        self.built.result()  # so that a failure to build is what the caller sees
        return self.submit(method, *args, timeout=timeout).result()

    def close(self) -> None:
        self.worker.close()
        _hosted.pop(self._key, None)


def _build(key: int, kind: str, args: tuple[Any, ...]) -> None:
    if key not in _hosted:
        _hosted[key] = pkgutil.resolve_name(kind)(*args)


def _call(key: int, method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_hosted[key], method)(*args)
