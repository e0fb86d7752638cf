"""Leave out the checks on sizes that follow from the others.

Each op states its own conditions, so a matmul of flattened operands asks for `b * s * k == b * s *
n` beside another op's `k == n`. A check goes only if those that stay prove it, for sizes of 0 too.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import sympy

from tritonize.graph.conditions import gap_of, is_exact, tightened
from tritonize.graph.nodes import Assumption
from tritonize.graph.sizes import Div, Mod, Size, never_negative, quotient


def essential(assumptions: Sequence[Assumption]) -> list[Assumption]:
    """Checks that accept the same inputs. Of two that say the same, the shorter stays."""
    first: dict[Size, Assumption] = {}
    for item in assumptions:
        if item.condition is not None and is_exact(item.condition):
            first.setdefault(item.condition, item)
    exact = sorted(first, key=_length)
    known = _Equalities()
    needed = set(known.learn([x for x in exact if x.rel_op == "=="]))
    needed.update(_bounds([x for x in exact if x.rel_op != "=="], known))
    staying = {condition: first[condition] for condition in needed}
    kept = [x for x in assumptions if x.condition not in first or staying.get(x.condition) is x]
    if len(kept) < len(assumptions):
        # A check that divides by a size goes last: it may have relied on one that is gone.
        kept.sort(key=lambda x: x.condition is not None and x.condition not in first)
    return kept


def _length(condition: Size) -> int:
    return sum(side.count_ops() for side in condition.args if side.args)


class _Equalities:
    """What the equalities so far make of each symbol that they settle."""

    def __init__(self) -> None:
        self.values: dict[Size, Size] = {}

    def resolved(self, size: Size) -> Size:
        for symbol in size.free_symbols:
            if symbol in self.values:
                self.values[symbol] = self.resolved(self.values[symbol])
        return size.xreplace(self.values)

    def gap(self, condition: Size) -> Size:
        left, right = map(self.resolved, condition.args)
        return _expanded(gap_of(condition.func(left, right, evaluate=False)))

    def learn(self, conditions: Iterable[Size]) -> Iterator[Size]:
        """Yields those that say something new."""
        waiting = []
        for condition in conditions:
            if self._solved(self.gap(condition)):
                yield condition
            else:
                waiting.append(condition)
        zeros: list[Size] = []
        # A multiple of 4 goes before the multiple of 2 that it makes needless.
        for condition in sorted(waiting, key=lambda x: -_modulus(x.lhs)):
            gap = self.gap(condition).primitive()[1]
            within = (x for x in zeros if x.free_symbols <= gap.free_symbols)
            if gap == 0 or any(quotient(gap, x) is not None for x in within):
                continue
            yield condition
            zeros.append(gap)
            if isinstance(gap, Mod) and (whole := gap.args[0]).is_Symbol:
                part = sympy.Dummy(integer=True, nonnegative=whole.is_nonnegative)
                self.values[whole] = gap.args[1] * part

    def _solved(self, gap: Size) -> bool:
        """Whether `gap == 0` settles a symbol."""
        gap = gap.primitive()[1]
        for term in sympy.Add.make_args(gap):
            sign, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and sign in (1, -1) and symbol not in (gap - term).free_symbols:
                self.values[symbol] = sign * (term - gap)
                return True
        return False


def _expanded(size: Size) -> Size:
    is_flat = all(x.as_coeff_Mul()[1].is_Atom for x in sympy.Add.make_args(size))
    return size if is_flat else sympy.expand(size)


def _modulus(size: Size) -> int:
    return int(size.args[1]) if isinstance(size, Mod) else 0


def _bounds(conditions: Sequence[Size], known: _Equalities) -> Iterator[Size]:
    """Those of the inequalities that are needed."""
    # No size is negative, which needs no check: with `b == a - 1`, it follows that `a >= 1`.
    sizes = (known.resolved(x) for x in list(known.values) if x.is_nonnegative)
    gaps: list[tuple[Size, Size]] = [(_expanded(x), None) for x in sizes if x.is_Add]
    gaps += [(known.gap(x), x) for x in conditions if x.rel_op != "!="]
    tightest: dict[Size, tuple[Size, Size]] = {}
    for gap, condition in gaps:
        constant, moving = tightened(gap).as_coeff_Add()
        if moving not in tightest or constant < tightest[moving][0]:
            tightest[moving] = constant, condition
    least = {x: -constant for x, (constant, _) in tightest.items() if x.is_Symbol and constant < 0}
    standing = {x + constant: x.free_symbols for x, (constant, _) in tightest.items()}
    for moving, (constant, condition) in tightest.items():
        if condition is None:
            continue
        gap = moving + constant
        symbols = standing.pop(gap)
        if moving.is_Symbol:  # It stays beside a longer rule that implies it: its error is clearer.
            is_implied = bool(moving.is_nonnegative and constant >= 0)
        else:
            others = [other for other, theirs in standing.items() if symbols <= theirs]
            is_implied = any(_holds(gap - other, least) for other in [0, *others])
        if not is_implied:
            standing[gap] = symbols
            yield condition
    for condition in (x for x in conditions if x.rel_op == "!="):
        gap = known.gap(condition)
        if not (_holds(gap - 1, least) or _holds(-gap - 1, least)):
            yield condition


def _holds(gap: Size, least: Mapping[Size, Size]) -> bool:
    """Whether `gap >= 0` is sure, once each symbol is at least its value in `least`."""
    raised = {x: _natural(x) + least[x] for x in gap.free_symbols if x in least}
    gap = _expanded(gap.xreplace(raised))
    if never_negative(gap):
        return True
    # A whole number that is above -1 is at least 0.
    unrounded = sympy.Add(*map(_at_least, sympy.Add.make_args(gap)))
    return bool((unrounded + 1).is_positive)


def _natural(symbol: Size) -> Size:
    return symbol if symbol.is_nonnegative else sympy.Dummy(integer=True, nonnegative=True)


def _at_least(term: Size) -> Size:
    """`t // k` lies between `(t - k + 1) / k` and `t / k`."""
    factor, share = term.as_coeff_Mul()
    if not isinstance(share, Div):
        return term
    top, count = share.args
    return factor / count * (top - (count - 1) * int(bool(factor > 0)))
