"""Read a matrix product, however it is spelled, as `left @ right`."""

import string
from collections.abc import Iterator
from typing import NamedTuple

from tritonize.compiler.library.editing import operands
from tritonize.graph.nodes import Node, Value


class Turned(NamedTuple):
    """`value.permute(dims)`."""

    value: Value
    dims: tuple[int, ...]

    @property
    def is_plain(self) -> bool:
        return list(self.dims) == sorted(self.dims)

    @property
    def transposed(self) -> "Turned":
        return Turned(self.value, (*self.dims[:-2], self.dims[-1], self.dims[-2]))


def plain(value: Value) -> Turned:
    return Turned(value, tuple(range(len(value.shape))))


def readings(node: Node) -> Iterator[tuple[Turned, Turned, Turned]]:
    """Each `(left, right, result)` for which `left @ right` is `result`."""
    tensors = operands(node)
    if len(tensors) != 2 or any(len(x.shape) < 2 or x.is_sparse for x in tensors):
        return
    if node.name in ("matmul", "bmm", "mm"):
        yield plain(tensors[0]), plain(tensors[1]), plain(node.results[0])
    elif node.name == "einsum":
        yield from _einsum(node.args["equation"], [*tensors, node.results[0]])


def subscripts(equation: str, tensors: list[Value]) -> tuple[str, str, str] | None:
    """Of two factors and their result, one for each dimension. None if one takes a diagonal."""
    factors, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:  # The result has the letters that stand once, in alphabetical order.
        once = sorted(x for x in factors if x.isalpha() and factors.count(x) == 1)
        result = "..." * ("..." in factors) + "".join(once)
    terms = [*factors.split(","), result]
    # Digits are no subscripts, so they can stand for the dimensions of an ellipsis.
    a, b, out = (
        term.replace("...", string.digits[: max(len(x.shape) - len(term) + 3, 0)][::-1])
        for term, x in zip(terms, tensors, strict=True)
    )
    return (a, b, out) if all(len(set(term)) == len(term) for term in (a, b, out)) else None


def _einsum(equation: str, tensors: list[Value]) -> Iterator[tuple[Turned, Turned, Turned]]:
    if not (terms := subscripts(equation, tensors)):
        return
    a, b, out = terms
    for (left, x), (right, y) in (pair := [(a, tensors[0]), (b, tensors[1])], pair[::-1]):
        batch = "".join(letter for letter in out if letter in left and letter in right)
        row, col = ("".join(set(term) & set(out) - set(batch)) for term in (left, right))
        inner = "".join(set(left + right) - set(out))
        if len(row) == len(col) == len(inner) == 1 and inner in left and inner in right:
            yield (
                Turned(x, tuple(map(left.index, batch + row + inner))),
                Turned(y, tuple(map(right.index, batch + inner + col))),
                Turned(tensors[2], tuple(map(out.index, batch + row + col))),
            )
