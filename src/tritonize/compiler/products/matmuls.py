"""Matmul, linear and einsum, each read as a sum over the subscripts that two factors share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Label, NotInlinedError, Reader
from tritonize.compiler.expr import Expr, apply, const, dot, position, reduce, walk, where, working
from tritonize.compiler.library.contractions import subscripts
from tritonize.compiler.plan import Tiling
from tritonize.compiler.products import factors
from tritonize.graph.nodes import Graph, Node, Value
from tritonize.graph.sizes import Div, Size, new_axis, product, same

_PROCESSORS, _LEAST_CHUNK, _DEPTH = 132, 512, 32
_FACTORS = {
    **{"matmul": ("self", "other"), "linear": ("input", "weight"), "dot": ("self", "tensor")},
    **{"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "mv": ("self", "vec")},
    **{"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"), "addmv": ("mat", "vec")},
}


@dataclass(frozen=True)
class Factor:
    value: Value
    letters: str

    @property
    def sizes(self) -> dict[str, Size]:
        """Of the subscripts that it varies along."""
        return {k: n for k, n in zip(self.letters, self.value.shape, strict=True) if n != 1}


@dataclass(frozen=True)
class Contraction:
    """`alpha * einsum(left, right) + beta * addend`."""

    left: Factor
    right: Factor
    result: Factor
    addend: Value | None
    alpha: Any
    beta: Any

    @property
    def summed(self) -> dict[str, Size]:
        return {k: n for k, n in self.left.sizes.items() if k not in self.result.letters}

    @property
    def unproven(self) -> list[tuple[Size, Size]]:
        """The sizes of one subscript that are written in different ways."""
        sizes = self.result.sizes | self.summed
        pairs = ((n, sizes[k]) for x in (self.left, self.right) for k, n in x.sizes.items())
        return [pair for pair in pairs if not same(*pair)]

    def own(self, factor: Factor) -> list[str]:
        """The result's subscripts that only this factor varies along, the outermost first."""
        other = self.right if factor is self.left else self.left
        ordered = (self.result.letters[dim] for dim in self.result.value.order)
        return [k for k in ordered if k in factor.sizes and k not in other.sizes]


def contraction_of(node: Node, graph: Graph) -> Contraction | None:
    args, result = node.args, node.results[0] if node.results else None
    if node.name == "einsum" and len(args["tensors"]) == 2:
        a, b = args["tensors"]
        terms = subscripts(args["equation"], [a, b, node.results[0]])
    elif node.name in _FACTORS:
        a, b = (args[key] for key in _FACTORS[node.name])
        terms = _matmul_subscripts(len(a.shape), len(b.shape), node.name == "linear")
    else:
        return None
    if not terms or not isinstance(result, Value) or a.is_sparse or b.is_sparse:
        return None
    left, right, out = map(Factor, (a, b, result), terms)
    addend = args["self"] if "beta" in args else args.get("bias")
    found = Contraction(left, right, out, addend, args.get("alpha", 1), args.get("beta", 1))
    known = out.sizes | found.summed
    if not known.keys() >= {*left.sizes, *right.sizes}:
        return None
    # What does not broadcast in the example is equal there, and a check can keep it so.
    agree = all(graph.example(a) == graph.example(b) > 1 for a, b in found.unproven)
    # A beta of 0 keeps NaN out of the result, so it must be known whether it is 0.
    is_plain = not getattr(found.beta, "free_symbols", None)
    return found if agree and is_plain and found.summed.keys() <= right.sizes.keys() else None


def _matmul_subscripts(left: int, right: int, turned: bool) -> tuple[str, str, str] | None:
    """For factors of these ranks. Linear's weight is `turned`."""
    if max(left, right) > 12:
        return None
    batches = ["0123456789"[: max(rank - 2, 0)][::-1] for rank in (left, right)]
    row, col = "m" * (left > 1), "n" * (right > 1)
    second = batches[1] + (col + "k" if turned else "k" + col)
    return batches[0] + row + "k", second, max(batches, key=len) + row + col


def lower_matmul(node: Node, arrays: Mapping[Value, Array], graph: Graph) -> Array:
    found = contraction_of(node, graph)
    assert found is not None
    for sizes in found.unproven:
        graph.assume(sympy.Eq(*sizes, evaluate=False))
    free = (product(x.sizes[k] for k in found.own(x)) for x in (found.left, found.right))
    if found.summed and min(map(graph.example, free)) > 1:
        return _Matmul(node, found, arrays, graph).array()

    # A matrix times a vector is bound by memory, and so a reduction like any other.
    def term(read: Reader, index: Index) -> tuple[Expr, Index]:
        summed = {k: new_axis(size) for k, size in found.summed.items()}
        places = dict(zip(found.result.letters, index, strict=True)) | summed
        a, b = (read(arrays[x.value], _at(x.letters, places)) for x in (found.left, found.right))
        return a * b, tuple(summed.values())

    return _summing(node, found, arrays, term)


def _summing(
    node: Node,
    found: Contraction,
    arrays: Mapping[Value, Array],
    term: Callable[[Reader, Index], tuple[Expr, Index]],
) -> Array:
    """The result as a reduction. `term` gives what is summed, and over which axes."""
    x = found.result.value
    sums = Array(x.shape, torch.float32, lambda r, i: reduce("sum", *term(r, i)), x.order)
    sums.origin, sums.op = x.origin, "reduce"

    def body(read: Reader, index: Index) -> Expr:
        return _finished(read(sums, index), found, arrays, read, index)

    return Array(x.shape, x.dtype, body, x.order, x.name, x.origin, node.name)


def _at(letters: str | list[str], places: Mapping[str, Size]) -> Index:
    return tuple(places.get(letter, sympy.S.Zero) for letter in letters)


def _finished(
    total: Expr, found: Contraction, arrays: Mapping[Value, Array], read: Reader, index: Index
) -> Expr:
    dtype = working(found.result.value.dtype)
    total = total * const(found.alpha, dtype)
    if found.addend is None or found.beta == 0:
        return total
    return total + read.broadcast(arrays[found.addend], index) * const(found.beta, dtype)


class _Matmul:
    """On tensor cores. The smaller factor is the one to pack, and so gives the tile's columns."""

    def __init__(
        self, node: Node, found: Contraction, arrays: Mapping[Value, Array], graph: Graph
    ) -> None:
        self.node, self.found, self.arrays = node, found, arrays
        self.precision = factors.precision_of(node, "matmul")
        self.large, self.small = found.left, found.right
        left, right = (graph.example(product(x.value.shape)) for x in (found.left, found.right))
        if self.precision != "half" and left < right:
            self.large, self.small = found.right, found.left

        # The last summed subscript runs in equal chunks, whose ends may lie past its own.
        self.letter, self.length = [*found.summed.items()][-1]
        self.splits, self.chunk, self.vector = self._splits(graph), self.length, 1
        if self.splits > 1 or self.precision != "half":
            self.vector = factors.vector_of(found.result.value.dtype)
            unit = _DEPTH if self.splits > 1 else self.vector
            count = Div(self.length + unit * self.splits - 1, unit * self.splits)
            self.chunk = unit * factors.named(
                graph, "steps" if self.splits > 1 else "vectors", count
            )
        self.order = [k for k in self.small.sizes if k not in found.summed] + list(found.summed)
        self.packs = self._packs()

    def _splits(self, graph: Graph) -> int:
        """Among how many programs to share each sum, so that a small result fills the GPU."""
        sizes = {k: graph.example(size) for k, size in self.found.result.sizes.items()}
        rows, cols = (
            math.prod(map(sizes.pop, self.found.own(x))) for x in (self.large, self.small)
        )
        tiles = math.prod(sizes.values()) * math.ceil(rows / 128) * math.ceil(cols / 128)
        return max(min(_PROCESSORS // max(tiles, 1), graph.example(self.length) // _LEAST_CHUNK), 1)

    def _exists(self, place: Size) -> Expr:
        return position(place) < position(self.length)

    def _packs(self) -> list[Array]:
        small, source = self.small, self.arrays[self.small.value]

        def copied(read: Reader, index: Index) -> Expr:
            exists, places = self._exists(index[-1]), dict(zip(self.order, index, strict=True))
            value = read(source, _at(small.letters, places), exists)
            loops = (read.labels[x].owner for x in walk([value]) if x.op in ("reduce", "scan"))
            if self.precision == "tf32x3" and (owners := list(filter(None, loops))):
                raise NotInlinedError(owners)  # Each of the two copies would run them again.
            return where(exists, value, 0)

        name = (small.value.name or "factor") + "_rounded" * (self.precision == "tf32")
        shape = [*(small.sizes[k] for k in self.order[:-1]), self.splits * self.chunk]
        purpose = "a matmul's smaller factor, with the summed index along memory"
        return factors.packed(name, purpose, small.value.dtype, shape, copied, self.precision)

    def _total(self, read: Reader) -> tuple[Size, Index, Expr, Tiling]:
        """One chunk's sum, after the axis of the chunks and the result's index."""
        found, split = self.found, new_axis(self.splits)
        sizes = found.result.sizes | found.summed | {self.letter: self.chunk}
        places = {k: new_axis(size) for k, size in sizes.items()}
        summed = _at(list(found.summed), places)
        places[self.letter] += split * self.chunk

        def stream(factor: Factor) -> Expr:
            index, exists = _at(factor.letters, places), self._exists(places[self.letter])
            return factors.streamed(read, self.arrays[factor.value], index, summed, exists)

        a = apply("tf32", stream(self.large)) if self.precision == "tf32" else stream(self.large)
        if self.precision == "half":
            b = [stream(self.small)]
        else:
            b = factors.loads(read, self.packs, _at(self.order, places))
        total = dot(self.precision, [a, *b], summed)
        read.labels[total] = Label(None, found.result.value.origin)
        rows, cols = (_at(found.own(factor), places) for factor in (self.large, self.small))
        index = _at(found.result.letters, places)
        batch = tuple(x for x in factors.moving([split, *index]) if x not in rows + cols)
        depth = product(axis.size for axis in summed)
        return split, index, total, Tiling(batch, rows, cols, depth, self.vector)

    def array(self) -> Array:
        found, x = self.found, self.found.result.value

        def whole(read: Reader) -> factors.Element:
            _, index, total, tiling = self._total(read)
            return index, _finished(total, found, self.arrays, read, index), tiling

        if self.splits == 1:
            return factors.product_for(self.node, whole)

        def part(read: Reader) -> factors.Element:
            split, index, total, tiling = self._total(read)
            return (split, *index), total, tiling

        shape, order = (sympy.Integer(self.splits), *x.shape), (0, *(k + 1 for k in x.order))
        parts = factors.Product(shape, torch.float32, None, order, "parts", x.origin, element=part)

        def term(read: Reader, index: Index) -> tuple[Expr, Index]:
            split = new_axis(self.splits)
            return read(parts, (split, *index)), (split,)

        return _summing(self.node, found, self.arrays, term)
