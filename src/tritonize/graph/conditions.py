"""Other spellings of one condition on sizes. Each holds for exactly the same values."""

import functools

import sympy

from tritonize.graph.sizes import Div, Mod, Size, same


def plain(condition: Size) -> Size:
    """One spelling for each bound on whole numbers: `a >= b`, with a constant on the right."""
    if not condition.is_Relational:
        return condition
    if condition.rel_op in ("==", "!="):
        if same(*condition.args):
            return sympy.sympify(condition.is_Equality)
        if condition.is_Equality and (whole := _divided_evenly(condition.lhs - condition.rhs)):
            return sympy.Eq(Mod(*whole), 0)
        return condition.reversed if condition.lhs.is_Number else condition
    slack = sympy.expand(condition.gts - condition.lts)
    if not slack.is_integer:
        return condition
    constant, moving = (slack - int(condition.rel_op in "<>")).as_coeff_Add()
    if all(term.could_extract_minus_sign() for term in sympy.Add.make_args(moving)):
        return sympy.Le(-moving, constant)
    if isinstance(moving, Div) and moving.args[1].is_Integer and moving.args[1] > 0:
        return plain(sympy.Ge(moving.args[0], -constant * moving.args[1]))
    return sympy.Ge(moving, -constant)


def _divided_evenly(difference: Size) -> tuple[Size, Size] | None:
    """`(n, k)` if `difference` is 0 just where `n % k` is: `chunk` says it by rounding up."""
    for share in difference.atoms(Div):
        rounded_up, count = share.args
        whole = rounded_up - count + 1
        gap = whole - count * share
        if count.is_Integer and count > 1 and (same(difference, gap) or same(difference, -gap)):
            return whole, count
    return None


@functools.lru_cache(maxsize=4096)
def readable(condition: Size) -> Size:
    """As a person would write it: `a - 2 == 2` is `a == 4`, and `a - b >= 0` is `a >= b`."""
    usual = plain(condition)
    if not is_exact(usual) or (usual.lhs.is_Symbol and usual.rhs.is_Symbol):
        return usual
    # `plain` multiplies out, and `(h - 2) * (w - 2) >= 1` is shorter as it came.
    sources = dict.fromkeys(filter(is_exact, (usual, condition)))
    spellings = [x for x in map(_rearranged, sources) if x.free_symbols]
    return min([*spellings, usual], key=lambda x: sum(map(sympy.count_ops, x.args)))


def is_exact(condition: Size) -> bool:
    """Whether it compares whole numbers, and computing them can neither round nor raise."""
    return bool(condition.is_Relational) and all(map(_is_whole, condition.args))


def _is_whole(size: Size) -> bool:
    if size.is_Atom:
        return bool(size.is_integer)
    if size.is_Pow or isinstance(size, Div | Mod):
        return bool(size.args[1].is_Integer and size.args[1] > 0) and _is_whole(size.args[0])
    is_total = isinstance(size, sympy.Add | sympy.Mul | sympy.Max | sympy.Min)
    return is_total and all(map(_is_whole, size.args))


def gap_of(condition: Size) -> Size:
    """What an exact condition holds to be 0, to differ from 0, or to be at least 0."""
    if condition.rel_op in ("==", "!="):
        return condition.lhs - condition.rhs
    return condition.gts - condition.lts - int(condition.rel_op in "<>")


def tightened(gap: Size) -> Size:
    """`gap >= 0` in lowest terms, and without a division where that is no longer."""
    constant, moving = gap.as_coeff_Add()
    factor, moving = moving.primitive()
    gap = moving + constant // factor
    shares = [x for x in gap.atoms(Div) if gap.coeff(x) in (1, -1)]
    if len(shares) != 1:
        return gap
    (top, count), sign = shares[0].args, gap.coeff(shares[0])
    rest = gap - sign * shares[0]
    # t // k >= n just where t >= k * n, and t // k <= n just where t < k * (n + 1).
    whole = top + count * rest if sign == 1 else count * (rest + 1) - 1 - top
    is_shorter = not rest.has(Div) and whole.count_ops() <= gap.count_ops()
    return tightened(whole) if is_shorter and whole.free_symbols else gap


def _rearranged(condition: Size) -> Size:
    """With no term subtracted and no common number as a factor, and the constant on the right.

    A common size stays, since it may be 0.
    """
    gap, relation = gap_of(condition), condition.rel_op
    if relation == "!=" and condition.rhs == 0 and condition.lhs.is_nonnegative:
        gap, relation = gap - 1, ">="
    if relation not in ("==", "!="):
        gap, relation = tightened(gap), ">="
    elif condition.lhs.is_Symbol and not condition.rhs.has(condition.lhs):
        return condition
    elif relation == "==" and (whole := _rounded_alike(gap)):
        return sympy.Eq(Mod(*whole), 0)
    else:
        gap = gap.primitive()[1]
    constant, moving = gap.as_coeff_Add()
    left = sympy.Add(*(x for x in sympy.Add.make_args(moving) if not x.could_extract_minus_sign()))
    if left == 0:
        return sympy.Rel(-moving, constant, relation.replace(">", "<"), evaluate=False)
    return sympy.Rel(left, left - gap, relation, evaluate=False)


def _rounded_alike(gap: Size) -> tuple[Size, Size] | None:
    """`(n, k)` if `gap` is between `n / k` rounded up and down, as of `x[::2]` and `x[1::2]`."""
    for share in gap.atoms(Div):
        whole, count = share.args
        difference = Div(whole + count - 1, count) - share
        if gap in (difference, -difference):
            return whole, count
    return None
