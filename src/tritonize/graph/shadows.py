"""Stand-ins for the Python functions that would turn a symbol into the example's value."""

import builtins
import contextlib
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from tritonize.compat.fake import SYMBOLIC
from tritonize.graph.symbols import Symbols


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


def _isinstance(item: Any, kinds: Any) -> bool:
    return isinstance(item.node.pytype() if isinstance(item, SYMBOLIC) else item, kinds)


class _Conversion(type):
    """`int` or `float`, for a type check or a call, but leaving a symbol symbolic."""

    def __instancecheck__(cls, item: Any) -> bool:
        return _isinstance(item, cls.__base__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind: Any = cls.__base__
        item = args[0] if args else None
        item = item.item() if isinstance(item, torch.Tensor) else item
        if isinstance(item, torch.SymInt | torch.SymFloat):
            return torch.sym_int(item) if kind is int else torch.sym_float(item)
        return kind(*args, **kwargs)


def _symbolic(name: str, symbols: Symbols) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if any(isinstance(arg, SYMBOLIC) for arg in args):
            return symbols.applied(f"math.{name}", *args)
        return getattr(math, name)(*args)

    return function


_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "tanh")
_BUILTINS = {
    "len": _len,
    "isinstance": _isinstance,
    "int": _Conversion("int", (int,), {}),
    "float": _Conversion("float", (float,), {}),
}


@contextlib.contextmanager
def shadowed(scope: dict[str, Any], symbols: Symbols) -> Iterator[None]:
    """Put the stand-ins among the globals of the user's module."""
    changes = {
        name: stand_in
        for name, stand_in in _BUILTINS.items()
        if scope.get(name, vars(builtins)[name]) is vars(builtins)[name]
    }
    functions = {name: _symbolic(name, symbols) for name in _FUNCTIONS}
    stand_ins: dict[int, Any] = {id(getattr(math, name)): new for name, new in functions.items()}
    stand_ins[id(math)] = SimpleNamespace(**vars(math) | functions)
    changes |= {name: stand_ins[id(item)] for name, item in scope.items() if id(item) in stand_ins}
    added = changes.keys() - scope.keys()
    before = {name: scope[name] for name in changes.keys() - added}
    scope.update(changes)
    try:
        yield
    finally:
        scope.update(before)
        for name in added:
            del scope[name]
