"""Follow what `forward` reads of the plain objects that a module holds, such as its config."""

import abc
import argparse
import contextlib
import copy
import enum
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic
from unittest import mock

from tritonize.problem.choose import is_identifier

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
_PLAIN_BASES = (object, abc.ABC, Generic, types.SimpleNamespace, *argparse.Namespace.__mro__)
_CONSTANTS = (type(None), bool, int, float, str)
_ABSENT = object()


class _Namespace(types.SimpleNamespace):
    """Unlike its base, it can be patched."""


@dataclass
class _Config:
    item: Any
    path: str
    before: dict[str, Any]
    """Its own attributes, when it was first seen."""
    read: dict[str, Any] = field(default_factory=dict)

    def constants(self) -> Iterator[tuple[str, Any]]:
        after = getattr(self.item, "__dict__", {})
        for name, value in self.read.items():
            is_kept = self.before.get(name, _ABSENT) is after.get(name, _ABSENT)
            if is_kept and getattr(self.item, name, _ABSENT) == value:
                yield f"{self.path}.{name}", value


class Configs(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._configs: dict[int, _Config] = {}
        self._twins: dict[int, tuple[Any, Any]] = {}
        """By the id of each original: it, and what stands for it."""
        self._classes: set[type] = set()

    def watched(self, item: Any, path: str) -> Any:
        """`item`, or an equal one, whose attributes are noted as they are read."""
        if not _is_config(item):
            return item
        if id(item) not in self._twins:
            twin = _Namespace(**vars(item)) if type(item) is types.SimpleNamespace else item
            self._twins[id(item)] = item, twin
            self._configs[id(twin)] = _Config(twin, path, dict(getattr(twin, "__dict__", {})))
            if (cls := type(twin)) not in self._classes:
                self._classes.add(cls)
                with contextlib.suppress(TypeError):  # a type that is written in C
                    noting = self._noting(cls.__getattribute__)
                    self.enter_context(mock.patch.object(cls, "__getattribute__", noting))
        return self._twins[id(item)][1]

    def constants(self) -> dict[str, Any]:
        """By path, without those that `forward` itself has changed. Call it after closing."""
        return dict(pair for config in self._configs.values() for pair in config.constants())

    def _noting(self, original: Callable[..., Any]) -> Callable[[Any, str], Any]:
        def read(owner: Any, name: str) -> Any:
            found, config = original(owner, name), self._configs.get(id(owner))
            if not (config and is_identifier(name)) or name.startswith("__"):
                return found
            if isinstance(found, enum.Enum) or type(found) in _CONSTANTS or _is_listing(found):
                config.read.setdefault(name, copy.copy(found))
            return self.watched(found, f"{config.path}.{name}")

        return read


def _is_listing(item: Any) -> bool:
    return type(item) in (list, tuple) and all(type(part) in _CONSTANTS for part in item)


def _is_config(item: Any) -> bool:
    """Not a logger, a container or anything else that a library defines."""
    bases = [base for base in type(item).__mro__ if base not in _PLAIN_BASES]
    is_foreign = any(base.__module__.partition(".")[0] in _LIBRARIES for base in bases)
    return not (is_foreign or callable(item) or type(item) is object)
