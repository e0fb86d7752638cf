"""The expression graph: what one element of a tensor is, in terms of its axes.

Expressions are immutable and deduplicated, so two are equal only if they are the same object.
Half types never appear, except on a load or a cast: arithmetic on them is done in float32.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tritonize.graph.sizes import Axis, Size, axes_in, never_negative
from tritonize.problem.tensors import HALVES

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(eq=False)
class Buffer:
    """A tensor in memory."""

    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None
    """Its dimensions from the outermost in, if it has no gaps. None if nothing is known."""
    strided: bool = False
    """Whether the strides are known only at run time. `order` is then what the example had."""
    purpose: str = ""


class Expr:
    """`op` is "const", "size", "load", "cast", "reduce", "dot", "scan", "random" or a primitive.

    `detail` is, in that order: the number, the SymPy expression, `(buffer, index)`, None,
    `(kind, axes)` twice, `(kind, axis, reverse)`, and the element's position in its random stream.
    Where `detail` holds Lookups, their values end `args`.
    """

    __slots__ = ("__weakref__", "args", "axes", "detail", "dtype", "op")
    op: str
    args: tuple["Expr", ...]
    dtype: torch.dtype
    detail: Any
    axes: frozenset[Axis]
    """The axes that it varies along."""

    def __add__(self, other: Any) -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: Any) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: Any) -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: Any) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: Any) -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Expr":
        return apply("div", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __and__(self, other: Any) -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: Any) -> "Expr":
        return apply("or", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __lt__(self, other: Any) -> "Expr":
        return apply("lt", self, other)

    def __le__(self, other: Any) -> "Expr":
        return apply("le", self, other)

    def __gt__(self, other: Any) -> "Expr":
        return apply("gt", self, other)

    def __ge__(self, other: Any) -> "Expr":
        return apply("ge", self, other)


class Lookup(Axis):
    """An index that is the value of an expression. A load at it is masked by `in_range`."""

    value: Expr

    @property
    def in_range(self) -> Expr:
        return within(self.value, self.size)


_EXISTING: weakref.WeakValueDictionary[tuple, Expr] = weakref.WeakValueDictionary()
_LOOKUPS: weakref.WeakValueDictionary[tuple, Lookup] = weakref.WeakValueDictionary()


def within(value: Expr, size: Size) -> Expr:
    return (value >= 0) & (value < position(size))


def lookup(value: Expr, size: Size) -> Size:
    """An int64 `value` as an index into a dimension of `size`."""
    if value.op in ("const", "size") and within(value, size) is TRUE:
        return sympy.sympify(value.detail)
    if (found := _LOOKUPS.get((value, size))) is None:
        found = _LOOKUPS[value, size] = Lookup("i", integer=True, nonnegative=True)
        found.value, found.size = value, size
    return found


def lookups_in(index: Iterable[Size]) -> list[Lookup]:
    found = {axis for place in index for axis in axes_in(place) if isinstance(axis, Lookup)}
    return sorted(found, key=lambda axis: axis.dummy_index)


def axes_of(index: Iterable[Size]) -> frozenset[Axis]:
    """The axes that an index varies along, itself or through its lookups."""
    axes = (axis for place in index for axis in axes_in(place))
    return frozenset().union(*(a.value.axes if isinstance(a, Lookup) else {a} for a in axes))


def _make(op: str, args: tuple[Expr, ...], dtype: torch.dtype, detail: Any = None) -> Expr:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, args, dtype, repr(detail) if op == "const" else detail)
    if (expr := _EXISTING.get(key)) is None:
        expr = _EXISTING[key] = Expr()
        expr.op, expr.args, expr.dtype, expr.detail = op, args, dtype, detail
        expr.args += tuple(found.value for found in lookups_in(sizes_of(expr)))
        expr.axes = axes_of(sizes_of(expr)).union(*(arg.axes for arg in args))
        if op in ("reduce", "dot"):
            expr.axes -= set(detail[1])
    return expr


def sizes_of(expr: Expr) -> tuple[Size, ...]:
    """The SymPy expressions that this node itself holds."""
    if expr.op == "load":
        return expr.detail[1]
    if expr.op == "scan":
        return (expr.detail[1],)
    return (expr.detail,) if expr.op in ("size", "random") else ()


def working(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def const(value: Any, dtype: torch.dtype) -> Expr:
    """A number, or a symbolic one, as `dtype`."""
    if isinstance(value, sympy.Basic):
        if not value.is_Number:
            if dtype.is_floating_point and not axes_in(value):
                return _make("size", (), dtype, value)
            return cast(_make("size", (), torch.int64 if value.is_integer else dtype, value), dtype)
        value = int(value) if value.is_Integer else float(value)
    if dtype.is_floating_point or dtype == torch.bool:
        return _make("const", (), dtype, bool(value) if dtype == torch.bool else float(value))
    limits = torch.iinfo(dtype)
    return _make("const", (), dtype, (int(value) - limits.min) % 2**limits.bits + limits.min)


def position(index: Size) -> Expr:
    return const(sympy.sympify(index), torch.int64)


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def load(buffer: Buffer, index: Iterable[Size], mask: Expr = TRUE) -> Expr:
    return _make("load", (mask,), buffer.dtype, (buffer, tuple(index)))


def random_bits(seed: Expr, place: Size) -> Expr:
    return _make("random", (seed,), torch.uint32, place)


def reduce(kind: str, value: Expr, axes: Iterable[Size]) -> Expr:
    """`kind` is "sum", "prod", "max", "min", or "count", which sums a condition."""
    moving = tuple(axis for axis in axes if axis != 0)
    dtype = torch.int64 if kind == "count" else value.dtype
    return _make("reduce", (value,), dtype, (kind, moving)) if moving else cast(value, dtype)


def dot(kind: str, factors: Iterable[Expr], axes: Iterable[Axis]) -> Expr:
    """A product's sum: "half", "tf32", "stencil", or "tf32x3" with the second factor in two."""
    return _make("dot", tuple(factors), torch.float32, (kind, tuple(axes)))


def scan(kind: str, value: Expr, axis: Axis, reverse: bool) -> Expr:
    """The "sum", "prod", "logsumexp", "max" or "min" up to here, or with `reverse` from here on."""
    return _make("scan", (value,), value.dtype, (kind, axis, reverse))


def identity(kind: str, dtype: torch.dtype) -> Expr:
    """What a reduction or a scan of nothing gives."""
    if kind not in ("max", "min", "logsumexp"):
        return const(int(kind == "prod"), dtype)
    if dtype.is_floating_point:
        return const(math.inf if kind == "min" else -math.inf, dtype)
    return const(torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max, dtype)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if value.op == "const" and (dtype.is_floating_point or not value.dtype.is_floating_point):
        number = value.detail
        return const(torch.tensor(number, dtype=dtype).item() if dtype in HALVES else number, dtype)
    if dtype == torch.bool:
        return apply("ne", value, 0)
    if value.op == "cast" and value.args[0].dtype == dtype and dtype in HALVES:
        return value.args[0]
    if dtype in HALVES and value.dtype != torch.float32:
        value = cast(value, torch.float32)
    return _make("cast", (value,), dtype)


def bitcast(value: Expr, dtype: torch.dtype) -> Expr:
    return value if value.dtype == dtype else _make("bitcast", (value,), dtype)


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    """`value` as a tensor of `dtype` would hold it, ready for more arithmetic."""
    return cast(cast(value, dtype), working(dtype))


def exactly(value: Expr) -> Expr:
    """A ratio or a root, rounded to nearest. In float32 Triton's own are off by up to 2 ulp."""
    is_approximate = value.op in ("div", "sqrt") and value.dtype == torch.float32
    return apply(f"{value.op}_rn", *value.args) if is_approximate else value


def settled(value: Expr) -> Expr:
    """The same bits in every kernel. A GPU would fuse a product with whatever is added next."""
    inner = value.args[0] if value.op == "neg" else value
    is_product = inner.op in ("mul", "div") and inner.dtype.is_floating_point
    factor = inner.args[-1] if is_product else None
    if factor is None or (factor.op == "const" and abs(math.frexp(factor.detail)[0]) == 0.5):
        return value  # A power of two rounds nothing.
    if value.op == "mul" and value.dtype == torch.float32:
        return apply("settled_product", *value.args)
    return apply("settled", value)


def apply(op: str, *operands: Any) -> Expr:
    """A primitive. Plain numbers take the type of the expressions beside them."""
    values = operands[1:] if op == "where" else operands
    dtype = next(item.dtype for item in values if isinstance(item, Expr))
    args = tuple(item if isinstance(item, Expr) else const(item, dtype) for item in operands)
    if dtype == torch.bool:
        op = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}.get(op, op)
    if simpler := _simplified(op, args):
        return simpler
    return _make(op, args, torch.bool if op in (*COMPARISONS, "signbit", "isnan") else dtype)


def where(condition: Expr, yes: Any, no: Any) -> Expr:
    return apply("where", condition, yes, no)


def _is(expr: Expr, value: Any) -> bool:
    return expr.op == "const" and expr.detail == value


def _simplified(op: str, args: tuple[Expr, ...]) -> Expr | None:
    first, last = args[0], args[-1]
    if op == "where":
        if first.op == "const" or args[1] is last:
            return last if first is FALSE else args[1]
        if args[1].op == "where" and args[1].args[2] is last:
            return where(first & args[1].args[0], args[1].args[1], last)
    if op in ("mul", "div") and _is(last, 1):
        return first
    if op == "mul" and _is(first, 1):
        return last
    if op == "not" and (first is TRUE or first is FALSE):
        return FALSE if first is TRUE else TRUE
    if op in ("and", "or") and first.dtype == torch.bool:
        neutral = TRUE if op == "and" else FALSE
        for a, b in ((first, last), (last, first)):
            if a.op == "const" or a is b:
                return b if a is neutral else a
    if (
        op in COMPARISONS
        and first.dtype == torch.int64
        and {first.op, last.op} <= {"const", "size"}
    ):
        return _decided(op, sympy.sympify(first.detail) - last.detail)
    return None


def _decided(op: str, difference: Size) -> Expr | None:
    """The outcome of comparing two indices, where their ranges settle it."""
    below, above = never_negative(-difference - 1), never_negative(difference - 1)
    at_most, at_least = never_negative(-difference), never_negative(difference)
    holds, fails = {
        "lt": (below, at_least),
        "le": (at_most, above),
        "gt": (above, at_most),
        "ge": (at_least, below),
        "eq": (at_most and at_least, below or above),
        "ne": (below or above, at_most and at_least),
    }[op]
    return TRUE if holds else FALSE if fails else None


def every(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda e: False) -> Iterator[Expr]:
    """Each distinct expression, after its arguments. Those of a `stop` node are not entered."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack += [] if stop(expr) else [(arg, False) for arg in reversed(expr.args)]


def rewrite(
    roots: Iterable[Expr],
    axes: Mapping[Axis, Size],
    replaced: Mapping[Expr, Expr] | None = None,
    over: Callable[[tuple[Axis, ...]], tuple[Axis, ...]] = lambda axes: axes,
) -> dict[Expr, Expr]:
    """Each expression with `axes` substituted, and reductions running `over` other axes."""
    done = dict(replaced or {})
    for expr in walk(roots, stop=done.__contains__):
        if expr in done:
            continue
        args = [done[arg] for arg in expr.args]
        moved = {old: lookup(done[old.value], old.size) for old in lookups_in(sizes_of(expr))}
        sizes = [size.xreplace({**axes, **moved}) for size in sizes_of(expr)]
        if expr.op == "load":
            done[expr] = load(expr.detail[0], sizes, args[0])
        elif expr.op == "size":
            done[expr] = const(sizes[0], expr.dtype)
        elif expr.op == "random":
            done[expr] = random_bits(args[0], sizes[0])
        elif expr.op == "reduce":
            done[expr] = reduce(expr.detail[0], args[0], over(expr.detail[1]))
        elif expr.op == "dot":
            done[expr] = dot(expr.detail[0], args, expr.detail[1])
        elif expr.op == "scan":
            done[expr] = scan(expr.detail[0], args[0], sizes[0], expr.detail[2])
        elif expr.op in ("cast", "bitcast"):
            done[expr] = (cast if expr.op == "cast" else bitcast)(args[0], expr.dtype)
        else:
            done[expr] = apply(expr.op, *args) if args else expr
    return done
