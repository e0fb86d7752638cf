"""A condition on sizes, as the sentence and the check that a generated file has for it."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import sympy

from tritonize.graph.conditions import readable
from tritonize.graph.nodes import Assumption
from tritonize.graph.sizes import Mod, Size, python
from tritonize.records.generated import DATA_DECIDES


class Place(NamedTuple):
    """Where a symbol's value comes from."""

    path: str
    """As the user would write it: `self.weight.shape[0]`."""
    code: str
    """In the names of the graph's inputs: `weight.shape[0]`."""


def phrased(condition: Size, places: Mapping[Size, Place]) -> Assumption:
    condition = readable(condition)

    def text(size: Size, field: str = "path") -> str:
        placed = [symbol for symbol in size.free_symbols if symbol in places]
        return _source(size, {symbol: getattr(places[symbol], field) for symbol in placed}.get)

    statement = f"{text(condition)} must hold"
    if condition.is_Relational:
        words = {"==": "be", "!=": "differ from", ">=": "be at least", "<=": "be at most"}
        verb = words.get(condition.rel_op) or f"be {condition.rel_op}"
        statement = f"{text(condition.lhs)} must {verb} {text(condition.rhs)}"
        if isinstance(condition.lhs, Mod) and condition.is_Equality and condition.rhs == 0:
            statement = "{} must be a multiple of {}".format(*map(text, condition.lhs.args))
    named = [places[symbol] for symbol in sorted(condition.free_symbols, key=str)]
    named.sort(key=lambda place: _mention(place.path, statement))
    found = tuple(dict.fromkeys(place.code for place in named))
    return Assumption(text(sympy.Not(condition), "code"), statement, found, condition)


def late_statement(condition: Size) -> str:
    """For a condition on sizes that depend on a tensor's values, and so have no place."""
    return f"{DATA_DECIDES} {_source(condition)}"


def _source(size: Size, named: Callable[[Size], str | None] = lambda size: None) -> str:
    return ast.unparse(ast.parse(python(size, named)))


def _mention(path: str, sentence: str) -> int:
    """Where the sentence first has it, and not as the end of a longer one."""
    found = re.search(rf"(?<![\w.]){re.escape(path)}", sentence)
    return found.start() if found else len(sentence)
