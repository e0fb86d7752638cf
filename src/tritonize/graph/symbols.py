"""The symbols of one capture, the conditions on them, and what those conditions imply."""

from collections.abc import Sequence
from typing import Any

import sympy

from tritonize.compat.fake import SYMBOLIC, FakeWorld, expression_of
from tritonize.graph.conditions import plain
from tritonize.graph.names import Names
from tritonize.graph.nodes import Assumption
from tritonize.graph.phrasing import Place, phrased
from tritonize.graph.sizes import Div, Mod, Power, Size, evaluate, same

# A size that depends on a tensor's values has no example. Schedules assume this one.
_GUESS = 1024

# PyTorch's own SymPy functions, by the name of their class.
_FUNCTIONS: dict[str, Any] = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], Div),
    **dict.fromkeys(["Mod", "PythonMod"], Mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], sympy.Function("TrueDiv", real=True)),
    **dict.fromkeys(["FloatPow"], Power),
    "PowByNatural": sympy.Function("Power", integer=True),
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Identity": lambda value: value,
    "ToFloat": sympy.Function("float", real=True),
    "TruncToInt": sympy.Function("int", integer=True),
    "RoundToInt": sympy.Function("round", integer=True),
    "RoundDecimal": sympy.Function("round", real=True),
    "FloorToInt": sympy.Function("math.floor", integer=True),
    "CeilToInt": sympy.Function("math.ceil", integer=True),
}


class UnwritableSizeError(Exception):
    """An expression that generated code could not compute."""


class Symbols:
    def __init__(self, world: FakeWorld, names: Names) -> None:
        self.world = world
        self.names = names
        self.examples: dict[Size, Any] = {}
        self.sources: dict[Size, Size] = {}
        self.unknown: set[Size] = set()
        self.late: list[Size] = []
        self._traced: dict[Size, Any] = {}
        self._places: dict[Size, Place] = {}
        self._own: dict[Size, Size] = {}
        self._translations: dict[Size, Size] = {}
        self._conditions: dict[Size, None] = {}
        self._equal: dict[Size, Size] = {}

    def new(self, name: str, place: Place, example: float, traced: float, is_size: bool) -> Any:
        """A symbolic number, which PyTorch is told has the value `traced`."""
        number = self.world.number(traced, is_size)
        kind = {"integer": True} if isinstance(example, int) else {"real": True}
        symbol = sympy.Symbol(name, nonnegative=is_size or None, **kind)
        self._own[expression_of(number)] = symbol
        self.examples[symbol], self._traced[symbol], self._places[symbol] = example, traced, place
        return number

    def applied(self, function: str, *numbers: Any) -> Any:
        """`function(*numbers)` as a symbolic float, for a function that PyTorch cannot trace."""
        expression = sympy.Function(function, real=True)(*map(self.of, numbers))
        number = self.world.number(float(self.traced(expression)))
        self._own[expression_of(number)] = expression
        return number

    def of(self, number: Any, is_size: bool = False) -> Size:
        """The expression for a number of PyTorch's, symbolic or not."""
        if not isinstance(number, SYMBOLIC):
            return sympy.sympify(number)
        return self.translated(expression_of(number), is_size)

    def unknown_in(self, number: Any) -> set[Size]:
        """The symbols in a number that only a tensor's values decide."""
        return self.of(number).free_symbols & self.unknown

    def translated(self, theirs: Size, is_size: bool = False) -> Size:
        if theirs.is_Symbol:
            if theirs not in self._own:
                kind = {"integer": True} if theirs.is_integer else {"real": True}
                name = self.names.fresh("count" if is_size else "number")
                self._own[theirs] = symbol = sympy.Symbol(name, nonnegative=is_size or None, **kind)
                self.examples[symbol] = self._traced[symbol] = _GUESS
                self.unknown.add(symbol)
            return self._own[theirs]
        if not theirs.args:
            return theirs
        if theirs not in self._translations:
            self._translations[theirs] = self._rebuilt(theirs, is_size)
        return self._translations[theirs]

    def _rebuilt(self, theirs: Size, is_size: bool) -> Size:
        args = [self.translated(arg, is_size) for arg in theirs.args]
        name = type(theirs).__name__
        if name.startswith("OpaqueUnaryFn_"):
            return sympy.Function(f"math.{name.partition('_')[2]}", real=True)(*args)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*args)
        if theirs.is_Function and name not in ("And", "Or", "Not", "Abs"):
            raise UnwritableSizeError(name)
        return theirs.func(*args)

    def traced(self, size: Size) -> Any:
        """The value that `size` has in this run of the reference."""
        return evaluate(size, self._traced)

    def differ(self, shape: Sequence[Size], other: Sequence[Size]) -> bool:
        """Whether two shapes do in this run."""
        return list(map(self.traced, shape)) != list(map(self.traced, other))

    def guessed(self, condition: Any) -> bool | None:
        """If it asks whether a size that depends on data is 0, or as another, the answer here."""
        asked = self.of(condition)
        if asked.is_Relational and asked.rhs == 0 and asked.lhs.is_nonnegative:
            return bool(self.traced(asked))
        return self.agreed(condition)

    def agreed(self, condition: Any) -> bool | None:
        """If it asks whether such a size equals another, they are required to. Else None."""
        asked = self.of(condition)
        is_negated = isinstance(asked, sympy.Ne)
        pairs = sympy.And.make_args(~asked if is_negated else asked)
        if not all(isinstance(pair, sympy.Eq) for pair in pairs):
            return None
        if not all(n.is_Symbol or (n.is_Integer and n > 1) for pair in pairs for n in pair.args):
            return None
        for pair in pairs:
            self.require_equal(*pair.args)
        return not is_negated

    def require(self, condition: Size) -> None:
        if condition is not sympy.true and condition is not True:
            self._conditions[sympy.sympify(condition)] = None

    def require_equal(self, a: Size, b: Size) -> None:
        if not same(a, b):
            self.require(sympy.Eq(a, b, evaluate=False))

    def decide(self, condition: Size) -> bool:
        """Whether `condition` holds in this run. It is then required to go the same way always."""
        outcome = bool(self.traced(condition))
        self.require(condition if outcome else sympy.Not(condition))
        return outcome

    def decide_alike(self, shape: Sequence[Any], other: Sequence[Any]) -> bool:
        """`decide` whether two of PyTorch's shapes are equal."""
        pairs = (map(self.of, pair) for pair in zip(shape, other, strict=True))
        return len(shape) == len(other) and all(self.decide(sympy.Eq(*pair)) for pair in pairs)

    def decide_emptiness(self, sizes: Sequence[Any]) -> None:
        """`decide` for each of PyTorch's sizes whether it is 0."""
        for size in sizes:
            self.decide(self.of(size) >= 1)

    def solve(self) -> list[Assumption] | None:
        """The checks that make the graph valid; None if the example itself would fail them."""
        for guard in self.world.guards():
            if guard.free_symbols <= self._own.keys():
                condition = self.translated(guard)
                if not (self.unknown_in(condition) or _only_excludes_0_or_1(condition)):
                    self.require(condition)
        assumptions = []
        ordered = sorted(self._conditions, key=_urgency)
        seen: set[Size] = set()
        bounds: dict[Size, list[Size]] | None = None
        for condition in ordered:
            if not condition.free_symbols <= self._places.keys():
                if not (condition.is_Equality and condition.reversed in self.late):
                    self.late.append(condition)
                continue
            if not evaluate(condition, self.examples):
                return None
            reduced = plain(self.resolved(condition))
            if reduced is sympy.true or reduced in seen:
                continue
            if isinstance(reduced, sympy.Ge):
                bounds = self._bounds(ordered) if bounds is None else bounds
                if any(_weaker(reduced, other) for other in bounds.get(reduced.lhs, ())):
                    continue
            written = self._shortest(condition, reduced)
            for needed in _nonzero_divisors(written):
                assumptions += [self.phrased(needed)] * (needed not in seen)
                seen.add(needed)
            seen.add(reduced)
            assumptions.append(self.phrased(written))
            self._learn(reduced)
            bounds = None if reduced.is_Equality else bounds
        self.late[:] = [c for c in map(self.resolved, self.late) if c is not sympy.true]
        self._learn_ones(ordered)  # last, or it would settle the late checks that it rests on
        return assumptions

    def _learn_ones(self, conditions: list[Size]) -> None:
        """A size broadcasts only if it reads 1, even where that settles none of its symbols."""
        for size in (x.lhs for x in conditions if x.is_Equality and x.rhs == 1):
            if size not in self.unknown and self.resolved(size) != 1:
                self._equal[size] = sympy.S.One

    def _shortest(self, condition: Size, reduced: Size) -> Size:
        """Once a size is known to be even, `n - (n + 1) // 2` reads better as `n // 2`."""
        short = reduced.xreplace(self.sources)
        is_about_the_same = condition.has(Div) and short.free_symbols == condition.free_symbols
        return min(condition, short, key=sympy.count_ops) if is_about_the_same else condition

    def _bounds(self, conditions: list[Size]) -> dict[Size, list[Size]]:
        """The lower bounds among `conditions`, by what they bound."""
        found: dict[Size, list[Size]] = {}
        for bound in (plain(self.resolved(x)) for x in conditions if not x.is_Equality):
            if isinstance(bound, sympy.Ge):
                found.setdefault(bound.lhs, []).append(bound)
        return found

    def resolved(self, size: Size) -> Size:
        """`size` in terms of the symbols that the equalities leave free."""
        return size.xreplace(self._equal) if self._equal and size.free_symbols else size

    def _learn(self, condition: Size) -> None:
        if not condition.is_Equality:
            return
        left, right = condition.args
        if isinstance(left, Mod) and right == 0:
            common = sympy.gcd(*left.args)
            whole, divisor = (sympy.cancel(arg / common) for arg in left.args)
            if whole.is_Symbol and whole.is_nonnegative and not divisor.has(whole):
                name = self.names.fresh(f"{whole.name}_part")
                part = sympy.Symbol(name, integer=True, nonnegative=True)
                self.sources[part] = Div(whole, divisor)
                self.examples[part] = evaluate(self.sources[part], self.examples)
                self._replace(whole, part * divisor)
            return
        difference = sympy.expand(left - right)
        # Scalars give way to sizes, and later sizes to earlier ones.
        present = difference.free_symbols
        candidates = [symbol for symbol in self.examples if symbol in present]
        for symbol in sorted(candidates, key=lambda s: not s.is_nonnegative)[::-1]:
            factor = difference.coeff(symbol)
            rest = sympy.expand(difference - factor * symbol)
            if symbol in self._places and factor in (1, -1, 1.0, -1.0) and not rest.has(symbol):
                self._replace(symbol, -rest * factor)
                return

    def _replace(self, symbol: Size, value: Size) -> None:
        for old, new in self._equal.items():
            if symbol in new.free_symbols:
                self._equal[old] = new.xreplace({symbol: value})
        self._equal[symbol] = value

    def phrased(self, condition: Size) -> Assumption:
        return phrased(condition, self._places)


def _urgency(condition: Size) -> tuple[bool, int]:
    """Simple equalities go first, since they make many of the other conditions redundant."""
    return not condition.is_Equality, len(condition.atoms(Div))


def _nonzero_divisors(condition: Size) -> list[Size]:
    """What must be checked before `condition` can be, since a tensor may be empty."""
    divisions = (x for x in sympy.postorder_traversal(condition) if isinstance(x, Div | Mod))
    factors = (factor for x in divisions for factor in sympy.Mul.make_args(x.args[1]))
    return [x >= 1 for x in factors if x.is_nonnegative and not x.is_positive]


def _weaker(a: Size, b: Size) -> bool:
    if not (isinstance(a, sympy.Ge) and isinstance(b, sympy.Ge) and a.lhs == b.lhs):
        return False
    return bool((b.rhs - a.rhs).is_positive)


def _only_excludes_0_or_1(condition: Size) -> bool:
    """PyTorch asks these to choose strides and shortcuts, which do not change any value."""
    condition = plain(condition.replace(sympy.Max, _without_floor_of_one))
    if condition is sympy.true:
        return True
    if isinstance(condition, sympy.Ne):
        return condition.rhs in (0, 1) and bool(condition.lhs.is_integer)
    if isinstance(condition, sympy.Ge):
        return condition.rhs in (1, 2) and bool(condition.lhs.is_nonnegative)
    return isinstance(condition, sympy.And | sympy.Or) and all(
        map(_only_excludes_0_or_1, condition.args)
    )


def _without_floor_of_one(*args: Size) -> Size:
    return sympy.Max(*(arg for arg in args if arg != 1))
