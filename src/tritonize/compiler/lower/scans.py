"""Running sums, products and extremes along one axis."""

import math
from typing import Any

import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, const, position, rounded, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering


def _scanned(kind: str, terms: Array, dim: int) -> Body:
    return lambda read, index: read.running(kind, terms, index, dim)


def _product(call: Call, terms: Array, dim: int) -> Body:
    """A running product that stays infinite, or zero, as it does when taken one by one.

    A block is multiplied as a tree, where a part may underflow after an infinity, or overflow
    after a zero, and give NaN. A second scan, of signs, zeros and infinities alone, cannot.
    """
    product = call.step("product", terms.shape, _scanned("prod", terms, dim))

    def kind(read: Reader, index: Index) -> Expr:
        term = read(terms, index)
        sign = f.sign(term)
        return where(f.is_infinite(read(product, index)), sign * math.inf, sign + (term - term))

    kinds = Array(terms.shape, terms.dtype, kind, op="view")
    settled = call.step("settled", terms.shape, _scanned("prod", kinds, dim))

    def body(read: Reader, index: Index) -> Expr:
        value, exact = read(product, index), read(settled, index)
        return where(f.is_nan(value) & f.differs(f.absolute(exact), 1), exact, value)

    return body


def _running(kind: str) -> Lowering:
    def lowering(call: Call, x: Array, dim: int, **_: Any) -> Body:
        is_float = call.dtype.is_floating_point
        if call.dtype == torch.bool or (kind == "logsumexp" and not is_float):
            raise UnsupportedError
        # Triton widens the sum of a narrow integer type, so do it outright. It wraps alike.
        wide = call.working if is_float else torch.int64

        def term(read: Reader, index: Index) -> Expr:
            value = read(x, index) if x.dtype == call.dtype else rounded(read(x, index), call.dtype)
            return cast(value, wide)

        if not x.shape or 1 in (x.shape[dim], call.shape[dim]):
            return term
        terms = Array(x.shape, wide, term, op="view")
        if kind == "prod" and is_float:
            return _product(call, terms, dim % len(x.shape))
        return _scanned(kind, terms, dim % len(x.shape))

    return lowering


def _extreme_and_place(kind: str) -> Lowering:
    """Of equal values the last one wins, and so does the last NaN."""

    def lowering(call: Call, x: Array, dim: int) -> list[Body]:
        wide = call.working if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else torch.int32

        def term(read: Reader, index: Index) -> Expr:
            return cast(rounded(read(x, index), x.dtype), wide)

        if not x.shape or 1 in (x.shape[dim], call.shape[dim]):
            return [term, lambda read, index: const(0, torch.int64)]
        dim %= len(x.shape)
        terms = Array(x.shape, wide, term, op="view")
        # The search has its own: stored values may come from a kernel that rounded another way.
        best, sought = (
            call.step(None, x.shape, _scanned(kind, terms, dim), wide) for _ in range(2)
        )

        def place(read: Reader, index: Index) -> Expr:
            wins = f.attains(term(read, index), read(sought, index))
            return where(wins, position(index[dim]), 0)

        places = Array(x.shape, torch.int64, place, op="view")
        return [lambda read, index: read(best, index), _scanned("max", places, dim)]

    return lowering


LOWERINGS: dict[str, Lowering] = {
    "cumsum": _running("sum"),
    "cumprod": _running("prod"),
    "logcumsumexp": _running("logsumexp"),
    "cummax": _extreme_and_place("max"),
    "cummin": _extreme_and_place("min"),
}
