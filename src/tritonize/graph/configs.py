"""Follow what `forward` reads of the plain objects that a module holds, such as its config."""

import argparse
import contextlib
import copy
import enum
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
_CONSTANTS = (type(None), bool, int, float, str)


class _Namespace(types.SimpleNamespace):
    """Unlike its base, it can be patched."""


class Configs(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._paths: dict[int, str] = {}
        self._watched: dict[int, tuple[Any, Any]] = {}
        """By the id of each original: it, and what stands for it."""
        self._classes: set[type] = set()
        self._read: dict[str, tuple[Any, str, Any]] = {}

    def watched(self, item: Any, path: str) -> Any:
        """`item`, or an equal one, whose attributes are noted as they are read."""
        if not _is_config(item):
            return item
        if id(item) not in self._watched:
            twin = _Namespace(**vars(item)) if type(item) is types.SimpleNamespace else item
            self._watched[id(item)], self._paths[id(twin)] = (item, twin), path
            if (cls := type(twin)) not in self._classes:
                self._classes.add(cls)
                with contextlib.suppress(TypeError):  # a type that is written in C
                    noting = self._noting(cls.__getattribute__)
                    self.enter_context(mock.patch.object(cls, "__getattribute__", noting))
        return self._watched[id(item)][1]

    def constants(self) -> dict[str, Any]:
        """By path, without those that `forward` itself has changed. Call it after closing."""
        read = self._read.items()
        return {path: was for path, (owner, name, was) in read if getattr(owner, name) == was}

    def _noting(self, original: Callable[..., Any]) -> Callable[[Any, str], Any]:
        def read(owner: Any, name: str) -> Any:
            found = original(owner, name)
            if id(owner) not in self._paths or name.startswith("__") or not name.isidentifier():
                return found
            path = f"{self._paths[id(owner)]}.{name}"
            if isinstance(found, enum.Enum) or type(found) in _CONSTANTS or _is_listing(found):
                self._read.setdefault(path, (owner, name, copy.copy(found)))
            return self.watched(found, path)

        return read


def _is_listing(item: Any) -> bool:
    return type(item) in (list, tuple) and all(type(part) in _CONSTANTS for part in item)


def _is_config(item: Any) -> bool:
    cls = type(item)
    if callable(item) or issubclass(cls, enum.Enum | dict | tuple):
        return False
    is_namespace = cls in (types.SimpleNamespace, argparse.Namespace)
    return is_namespace or cls.__module__.partition(".")[0] not in _LIBRARIES
