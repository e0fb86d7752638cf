"""Symbolic sizes and indices: SymPy expressions with Python's integer operators."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

Size = Any
"""A SymPy expression over sizes, scalar arguments and axes."""

Power = sympy.Function("Power", real=True)
"""Python's `**`, which SymPy leaves as it is."""


class Axis(sympy.Dummy):
    """An index that runs from 0 to `size - 1`."""

    size: Size
    role: str | None = None
    """What a kernel calls it, where it has to work it out of a joint index."""


def new_axis(size: Size, role: str | None = None) -> Size:
    if size == 1:
        return sympy.S.Zero
    axis = Axis("i", integer=True, nonnegative=True)
    axis.size, axis.role = sympy.sympify(size), role
    return axis


@functools.lru_cache(maxsize=4096)
def axes_in(size: Size) -> frozenset[Axis]:
    return frozenset(symbol for symbol in size.free_symbols if isinstance(symbol, Axis))


def product(sizes: Iterable[Size]) -> Size:
    return sympy.Mul(*sizes)


def _sample(size: Size) -> int | None:
    """A polynomial's value at one arbitrary point. It refutes most claims without any algebra."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return 2**20 + hash(size) % 2**20
    if not (size.is_Add or size.is_Mul or (size.is_Pow and size.exp.is_Integer and size.exp > 0)):
        return None
    parts = [part for part in map(_sample, size.args) if part is not None]
    if len(parts) < len(size.args):
        return None
    return sum(parts) if size.is_Add else math.prod(parts) if size.is_Mul else parts[0] ** parts[1]


def same(a: Size, b: Size) -> bool:
    if a == b:
        return True
    difference = sympy.sympify(a - b)
    return not _sample(difference) and sympy.expand(difference) == 0


@functools.lru_cache(maxsize=4096)
def quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, where that is whole for every value of the symbols."""
    top, bottom = _sample(a), _sample(b)
    if b == 0 or (top and bottom and top % bottom):
        return None
    ratio = a / b
    if not ratio.is_integer and (a.is_Add or b.is_Add or a.has(sympy.Add)):
        ratio = sympy.cancel(ratio)
    return ratio if sympy.denom(sympy.together(ratio)) == 1 else None


@functools.lru_cache(maxsize=4096)
def _multiples(a: Size, b: Size) -> tuple[Size, Size]:
    """`(q, r)` with `a == q * b + r`. Triton rounds towards zero, so r must not be negative."""
    whole, rest = sympy.S.Zero, sympy.S.Zero
    groups: dict[Size, Size] = {}
    for term in sympy.Add.make_args(sympy.expand(a)):
        factor, moving = term.as_independent(*axes_in(term), as_Add=False)
        groups[moving] = groups.get(moving, 0) + factor
    for moving, factor in groups.items():
        for part in [factor] if quotient(factor, b) is not None else sympy.Add.make_args(factor):
            if (ratio := quotient(part, b)) is not None:
                whole += ratio * moving
            else:
                rest += part * moving
    return (whole, rest) if never_negative(rest) else (sympy.S.Zero, a)


class Div(sympy.Function):
    """`a // b`."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size | None:
        if a.is_Integer and b.is_Integer and b != 0:
            return a // b
        if isinstance(a, Div):
            return Div(a.args[0], a.args[1] * b)
        whole, rest = _multiples(a, b)
        if rest == 0 or (never_negative(rest) and never_negative(b - 1 - rest)):
            return whole
        return whole + Div(rest, b) if whole != 0 else None

    def _eval_is_nonnegative(self) -> bool | None:
        # An index is negative only where it is masked.
        return True if axes_in(self) or all(arg.is_nonnegative for arg in self.args) else None


class Mod(sympy.Function):
    """`a % b`."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size | None:
        if a.is_Integer and b.is_Integer and b != 0:
            return a % b
        whole, rest = _multiples(a, b)
        if rest == 0 or (never_negative(rest) and never_negative(b - 1 - rest)):
            return rest
        return Mod(rest, b) if whole != 0 else None

    def _eval_is_nonnegative(self) -> bool | None:
        return self.args[1].is_nonnegative or None


class Pick(sympy.Function):
    """`c if a < b else d`."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size, c: Size, d: Size) -> Size | None:
        if c == d or never_negative(b - 1 - a):
            return c
        return d if never_negative(a - b) else None


def _extreme(size: Size, highest: bool) -> Size | None:
    """The most, or the least, that `size` reaches as its axes run."""
    if not axes_in(size):
        return size
    if isinstance(size, Axis):
        return size.size - 1 if highest else sympy.S.Zero
    if isinstance(size, Mod):
        return size.args[1] - 1 if highest else sympy.S.Zero
    if isinstance(size, Div):
        return None if highest else sympy.S.Zero
    if size.is_Add:
        parts = [_extreme(term, highest) for term in size.args]
        return None if None in parts else sympy.Add(*parts)
    factor, moving = size.as_independent(*axes_in(size), as_Add=False)
    if moving != size and (factor.is_nonnegative or factor.is_nonpositive):
        part = _extreme(moving, highest == bool(factor.is_nonnegative))
        return None if part is None else factor * part
    return None


@functools.lru_cache(maxsize=4096)
def never_negative(size: Size) -> bool:
    least = _extreme(sympy.sympify(size), highest=False)
    return least is not None and bool(least.is_nonnegative or sympy.expand(least).is_nonnegative)


def flatten(index: Iterable[Size], shape: Iterable[Size]) -> Size:
    """The position of `index` in a row-major array."""
    flat, stride = sympy.S.Zero, sympy.S.One
    for position, size in reversed(list(zip(index, shape, strict=True))):
        flat, stride = flat + position * stride, stride * size
    return flat


def unflatten(flat: Size, shape: Iterable[Size]) -> tuple[Size, ...]:
    sizes = list(shape)
    first = next((k for k, size in enumerate(sizes) if size != 1), 0)
    index = []
    for k, size in enumerate(sizes):
        position = Div(flat, product(sizes[k + 1 :]))
        index.append(sympy.S.Zero if size == 1 else position if k == first else Mod(position, size))
    return tuple(index)


def recombined(size: Size) -> Size:
    """`size`, with each `a // b * b + a % b` turned back into `a`."""
    if not size.has(Mod):
        return size
    opened = sympy.expand(size.replace(Mod, lambda a, b: a - b * Div(a, b)))
    return opened if len(opened.atoms(Div, Mod)) < len(size.atoms(Div, Mod)) else size


_INFIX = {
    **{"Div": "//", "Mod": "%", "TrueDiv": "/", "Power": "**"},
    **{"Equality": "==", "Unequality": "!=", "And": "and", "Or": "or"},
    **{"StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">", "GreaterThan": ">="},
}
_CALLS = {"Max": "max", "Min": "min", "Abs": "abs", "Not": "not "}


def python(size: Size, named: Callable[[Size], str | None] = lambda size: None) -> str:
    """Python source, with parentheses to spare. `named` may give the text of any part."""
    size = sympy.sympify(size)
    if text := named(size):
        return text
    if size.is_Symbol:
        return size.name
    if size is sympy.true or size is sympy.false:
        return str(bool(size))
    if size.is_Number:
        return f"({int(size) if size.is_Integer else number(float(size))})"
    kind = type(size).__name__
    if size.is_Add or size.is_Mul:
        return _arithmetic(size, named)
    parts = [python(arg, named) for arg in size.args]
    if size.is_Pow:
        repeats = size.exp.is_Integer and 0 < size.exp < 5
        return f"({' * '.join(parts[:1] * size.exp) if repeats else ' ** '.join(parts)})"
    if kind == "Pick":
        return "({2} if {0} < {1} else {3})".format(*parts)
    if kind in _INFIX:
        return "(" + f" {_INFIX[kind]} ".join(parts) + ")"
    return f"({_CALLS.get(kind, kind)}({', '.join(parts)}))"


def _arithmetic(size: Size, named: Callable[[Size], str | None]) -> str:
    """Indices come first, since they are 64 bits wide and widen what follows."""

    def rank(part: Size) -> tuple[bool, bool, bool, str]:
        subtracted = size.is_Add and part.could_extract_minus_sign()
        return subtracted, not axes_in(part), part.is_Number, python(part, named)

    if size.is_Mul:
        if size.could_extract_minus_sign():
            return f"(-{python(-size, named)})"
        return "(" + " * ".join(python(part, named) for part in sorted(size.args, key=rank)) + ")"
    first, *others = sorted(size.args, key=rank)
    text = python(first, named)
    for term in others:
        negative = term.could_extract_minus_sign()
        text += f" - {python(-term, named)}" if negative else f" + {python(term, named)}"
    return f"({text})"


def number(value: complex) -> str:
    """A Python number as source. `repr` alone gives names for infinities and NaN."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'{"-" * (value < 0)}float("{abs(value)}")'
    return repr(value)


def evaluate(size: Size, values: Mapping[Size, Any]) -> Any:
    """The value of `size`, as the generated file would compute it."""
    text = python(size, lambda part: f"({number(values[part])})" if part.is_Symbol else None)
    return eval(text, {"math": math})
