"""Unpickle what untrusted code sent. An ordinary pickle may call any function that it names."""

import collections
import dataclasses
import enum
import importlib
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from tritonize.errors import TritonizeError
from tritonize.problem.pickling import Pickler

Finder = Callable[[str, str], Any]
"""From a module and a name to what a pickle may use under that name, or else None."""

_STANDARD = {
    "builtins": ("bool", "int", "float", "complex", "str", "tuple", "dict", "slice"),
    "collections": ("Counter", "OrderedDict"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}
# Not `__main__` or the recorder's hook, which act when they are imported.
_OUR_MODULE = re.compile(r"tritonize(?!\.doctor\.recording)(\.[a-z]\w*)+")


class RefusedError(Exception):
    """The message is not plain data."""


def plain_data(module: str, name: str) -> Any:
    """A few standard containers, and tritonize's own records and errors."""
    if name in _STANDARD.get(module, ()):
        return getattr(importlib.import_module(module), name)
    if not _OUR_MODULE.fullmatch(module):
        return None
    found = vars(importlib.import_module(module)).get(name)
    if not isinstance(found, type) or found.__module__ != module:
        return None
    return found if _is_record(found) or issubclass(found, tuple | enum.Enum) else None


def loads(data: Any, buffers: Iterable[Any] = (), finder: Finder = plain_data) -> Any:
    """Raises RefusedError, also for a message that is no pickle."""
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.finder = finder
    try:
        return unpickler.load()
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(f"it cannot be read ({type(error).__name__})") from None


class PlainPickler(Pickler):
    """For the confined side. What merely stands for a plain value is sent as that value."""

    def reducer_override(self, value: Any) -> Any:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and isinstance(value, numpy.number | numpy.bool_ | numpy.str_):
            return type(value.item()), (value.item(),)
        if torch and isinstance(value, torch.Size):
            return tuple, (list(value),)
        if isinstance(value, collections.defaultdict):
            return dict, (dict(value),)
        return super().reducer_override(value)


def _is_record(kind: type) -> bool:
    is_model = hasattr(kind, "__pydantic_fields__")
    return is_model or dataclasses.is_dataclass(kind) or issubclass(kind, TritonizeError)


class _Unpickler(pickle._Unpickler):
    """The one in Python, since the one in C lets a pickle set attributes of a class."""

    finder: Finder
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.finder(module, name)) is None:
            raise RefusedError(f"it names {f'{module}.{name}'[:100]!a}")
        return found

    def _build(self) -> None:
        if not _is_record(type(self.stack[-2])):
            raise RefusedError("it alters something other than a record")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch: ClassVar[dict[int, Any]] = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _build}
