"""Prove that a mask is causal, by working out its element on each side of a diagonal."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from tritonize.compiler.lower.layout import source_index
from tritonize.graph.nodes import Node, Value
from tritonize.graph.sizes import Size, axes_in, new_axis

CASTS = ("to", "_to_copy", "type_as", "clone")

# Every type that can hold one of these holds it exactly, so Python's arithmetic is PyTorch's.
_EXACT = (0, 1, math.inf, -math.inf)
_FILLED = {"ones": 1, "zeros": 0}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
}
_OF_NUMBERS = {"eq": operator.eq, "ne": operator.ne, "mul": operator.mul}
# For whole numbers, what is at least 0 where the comparison holds.
_SLACKS: dict[str, Callable[[Any, Any], Any]] = {
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
}


class _UnknownError(Exception):
    """The element depends on data, or on its place in some other way."""


def kind_of(node: Node) -> str:
    return node.name.partition(".")[0]


def sides_of(
    item: Any, shape: tuple[Size, ...], makers: Mapping[Value, Node]
) -> tuple[Any, Any, Size | None] | None:
    """Of `item`, broadcast to `shape`: its value where `col < row + reach`, elsewhere, and `reach`.

    A constant has no reach. None if the graph does not show that it is of either kind.
    """
    index = tuple(map(new_axis, shape))
    sides = [_Side(makers, index[-2] - index[-1], is_seen) for is_seen in (True, False)]
    try:
        seen, hidden = (side.element(item, index) for side in sides)
    except _UnknownError:
        return None
    reaches = sides[0].reaches | sides[1].reaches
    if len(reaches) > 1 or seen not in _EXACT or hidden not in _EXACT:
        return None
    return seen, hidden, next(iter(reaches), None)


class _Side:
    """An element is a Python number, or for a position a SymPy expression."""

    def __init__(self, makers: Mapping[Value, Node], lead: Size, is_seen: bool) -> None:
        self.makers, self.lead, self.is_seen = makers, lead, is_seen
        self.reaches: set[Size] = set()

    def element(self, item: Any, index: tuple[Size, ...]) -> Any:
        if not isinstance(item, Value):
            return item
        if item not in self.makers:
            raise _UnknownError
        own = zip(index[len(index) - len(item.shape) :], item.shape, strict=True)
        index = tuple(sympy.S.Zero if size == 1 else place for place, size in own)
        found = self._result(self.makers[item], index)
        if isinstance(found, sympy.Basic):
            if item.dtype in (torch.int32, torch.int64) and found.is_integer:
                return found
        elif found in _EXACT and (item.dtype.is_floating_point or math.isfinite(found)):
            return found
        raise _UnknownError

    def _holds(self, slack: Size) -> bool:
        """Whether `slack >= 0` on this side, if the line between them is a diagonal."""
        for is_below, reach in ((True, slack - self.lead + 1), (False, -slack - self.lead)):
            if not axes_in(reach := sympy.expand(reach)) and reach.is_integer:
                self.reaches.add(reach)
                return is_below == self.is_seen
        raise _UnknownError

    def _result(self, node: Node, index: tuple[Size, ...]) -> Any:
        kind, args = kind_of(node), node.args

        def read(name: str) -> Any:
            return self.element(args[name], index)

        def number(name: str) -> Any:
            if isinstance(found := read(name), sympy.Basic) or found not in _EXACT:
                raise _UnknownError
            return found

        filler = kind.removeprefix("new_").removesuffix("_like")
        if filler in _FILLED:
            return _FILLED[filler]
        if filler == "full":
            return number("fill_value")
        if kind == "fill":
            return number("value")
        if kind in ("constant", "scalar_tensor") and not index:
            return number("values" if kind == "constant" else "s")
        if kind == "arange":
            return args.get("start", 0) + index[0] * args.get("step", 1)
        if kind == "view" and args["view"].kind in ("slice", "permute", "reshape", "expand"):
            shapes = node.results[0].shape, args["self"].shape
            return self.element(args["self"], tuple(source_index(args["view"], index, *shapes)))
        if kind in CASTS:
            return read("self")
        if kind in ("tril", "triu"):
            slack = index[-2] - index[-1] + args["diagonal"]
            return read("self") if self._holds(slack if kind == "tril" else -slack) else 0
        if kind == "logical_not" or (kind == "bitwise_not" and args["self"].dtype == torch.bool):
            return not number("self")
        if kind == "masked_fill":
            return number("value" if number("mask") else "self")
        if kind == "where" and "other" in args:
            return number("self" if number("condition") else "other")
        if kind in _OF_NUMBERS:
            return _OF_NUMBERS[kind](number("self"), number("other"))
        if kind in _ARITHMETIC and args.get("alpha", 1) == 1:
            return _ARITHMETIC[kind](read("self"), read("other"))
        if kind in _SLACKS:
            a, b = read("self"), read("other")
            if not isinstance(a - b, sympy.Basic):
                return getattr(operator, kind)(number("self"), number("other"))
            return self._holds(_SLACKS[kind](a, b))
        raise _UnknownError
