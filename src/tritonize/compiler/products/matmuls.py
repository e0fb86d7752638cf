"""Matmul, linear and einsum, each read as a sum over the subscripts that two factors share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy

from tritonize.compiler.arrays import Array, Index, Label, Reader
from tritonize.compiler.expr import Expr, apply, const, dot, reduce, working
from tritonize.compiler.library.contractions import subscripts
from tritonize.compiler.plan import Tiling
from tritonize.compiler.products import factors
from tritonize.graph.nodes import Graph, Node, Value
from tritonize.graph.sizes import Size, new_axis, product, same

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

    def own(self, factor: Factor) -> list[str]:
        """The result's subscripts that only this factor varies along, the outermost first."""
        other = self.right if factor is self.left else self.left
        ordered = (self.result.letters[dim] for dim in self.result.value.order)
        return [k for k in ordered if k in factor.sizes and k not in other.sizes]


def contraction_of(node: Node) -> Contraction | None:
    args, result = node.args, node.results[0] if node.results else None
    if node.name == "einsum" and len(args["tensors"]) == 2 and "->" in args["equation"]:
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
    sizes = out.sizes | found.summed
    agree = all(k in sizes and same(n, sizes[k]) for x in (left, right) for k, n in x.sizes.items())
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
    found = contraction_of(node)
    assert found is not None
    free = (product(x.sizes[k] for k in found.own(x)) for x in (found.left, found.right))
    if found.summed and min(map(graph.example, free)) > 1:
        return _on_tensor_cores(node, found, arrays, graph)

    # A matrix times a vector is bound by memory, and so a reduction like any other.
    def body(read: Reader, index: Index) -> Expr:
        summed = {k: new_axis(size) for k, size in found.summed.items()}
        places = dict(zip(found.result.letters, index, strict=True)) | summed
        a, b = (read(arrays[x.value], _at(x.letters, places)) for x in (found.left, found.right))
        total = reduce("sum", a * b, summed.values())
        read.labels.setdefault(total, Label(None, x.origin, array))
        return _finished(total, found, arrays, read, index)

    (x,) = node.results
    array = Array(x.shape, x.dtype, body, x.order, x.name, x.origin, node.name)
    return array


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


def _on_tensor_cores(
    node: Node, found: Contraction, arrays: Mapping[Value, Array], graph: Graph
) -> Array:
    precision, large, small = factors.precision_of(node, "matmul"), found.left, found.right
    elements = [graph.example(product(x.value.shape)) for x in (large, small)]
    if precision != "half" and elements[0] < elements[1]:
        large, small = small, large
    # The smaller factor is the one to copy.
    order = [k for k in small.sizes if k not in found.summed] + list(found.summed)

    def copied(read: Reader, index: Index) -> Expr:
        return read(arrays[small.value], _at(small.letters, dict(zip(order, index, strict=True))))

    name = (small.value.name or "factor") + "_rounded" * (precision == "tf32")
    shape = [small.sizes[k] for k in order]
    packs = factors.packed(name, small.value.dtype, shape, copied, precision)

    def element(read: Reader) -> factors.Element:
        places = {k: new_axis(size) for k, size in (found.result.sizes | found.summed).items()}
        summed = _at(list(found.summed), places)

        def stream(factor: Factor) -> Expr:
            return factors.streamed(read, arrays[factor.value], _at(factor.letters, places), summed)

        a = apply("tf32", stream(large)) if precision == "tf32" else stream(large)
        b = (
            [stream(small)]
            if precision == "half"
            else factors.loads(read, packs, _at(order, places))
        )
        total = dot(precision, [a, *b], summed)
        read.labels[total] = Label(None, found.result.value.origin)
        rows, cols = _at(found.own(large), places), _at(found.own(small), places)
        index = _at(found.result.letters, places)
        batch = tuple(axis for axis in factors.moving(index) if axis not in rows + cols)
        tiling = Tiling(batch, rows, cols, product(found.summed.values()))
        return index, _finished(total, found, arrays, read, index), tiling

    return factors.product_for(node, element)
