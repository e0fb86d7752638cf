"""What matmuls and convolutions share: how their two factors reach the tensor cores.

One factor is streamed from wherever it lies. For float32 the other is packed first: rounded or
split to TF32, with the summed index running along memory, as Hopper's instructions need it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Label, NotInlinedError, Reader
from tritonize.compiler.expr import TRUE, Buffer, Expr, apply, cast, lookups_in, rounded
from tritonize.compiler.lower.call import Body
from tritonize.compiler.plan import Kernel, Store, Tiling
from tritonize.graph.nodes import Graph, Node
from tritonize.graph.sizes import Axis, Size, axes_in
from tritonize.problem.tensors import HALVES

Element = tuple[Index, Expr, Tiling]


@dataclass(eq=False)
class Product(Array):
    """An array that is never inlined, since it needs a kernel of a shape of its own."""

    element: Callable[[Reader], Element] = field(kw_only=True)

    def kernel(self, buffer: Buffer, read: Reader) -> Kernel:
        index, value, tiling = self.element(read)
        value = rounded(value, self.dtype) if self.is_rounded else value
        read.labels[value] = Label(self.name, self.origin, self)
        store = Store(buffer, index, value, self.origin)
        kernel = Kernel(tiling.axes, (), (store,), read.labels, tiling=tiling)
        if loops := [*kernel.find("reduce"), *kernel.find("scan")]:  # in a bias
            raise NotInlinedError(kernel.owners(loops, self))
        return kernel


def product_for(node: Node, element: Callable[[Reader], Element]) -> Product:
    (x,), op = node.results, node.name.partition(".")[0]
    return Product(x.shape, x.dtype, None, x.order, x.name, x.origin, op, element=element)


def precision_of(node: Node, flag: str) -> str:
    """Never coarser than the reference, whose `flag` is "matmul" or "conv"."""
    if node.results[0].dtype in HALVES:
        return "half"
    return "tf32" if flag in node.tf32 else "tf32x3"


def packed(
    name: str,
    purpose: str,
    dtype: torch.dtype,
    shape: Sequence[Size],
    body: Body,
    precision: str,
    roles: Sequence[str] = (),
) -> list[Array]:
    """A contiguous copy; for "tf32x3", its rounding to TF32 and what that leaves out."""

    def array(suffix: str, element: Body, what: str) -> Array:
        named = name + suffix
        return Array(tuple(shape), dtype, element, None, named, roles=tuple(roles), purpose=what)

    def high(read: Reader, index: Index) -> Expr:
        return apply("tf32", body(read, index))

    def low(read: Reader, index: Index) -> Expr:
        return body(read, index) - high(read, index)

    in_tf32 = f"{purpose}, rounded to TF32"
    if precision == "tf32x3":
        return [array("_high", high, in_tf32), array("_low", low, "what that rounding leaves out")]
    return [array("", high, in_tf32) if precision == "tf32" else array("", body, purpose)]


def loads(read: Reader, arrays: Sequence[Array], index: Index) -> list[Expr]:
    """Of packed arrays, in their own type."""
    if missing := [array for array in arrays if array not in read.buffers]:
        raise NotInlinedError(missing)
    return [cast(read(array, index), array.dtype) for array in arrays]


def streamed(
    read: Reader, array: Array, index: Index, summed: Sequence[Size], when: Expr = TRUE
) -> Expr:
    """A load whose address moves in even steps through the loop. What is more is stored first."""
    element = cast(read(array, index, when), array.dtype)
    if array in read.buffers:
        return element
    wanted = set().union(*(axes_in(p) for p, n in zip(index, array.shape, strict=True) if n != 1))
    if element.op != "load" or element.args[0] is not when or element.axes != wanted:
        raise NotInlinedError([array])
    places = element.detail[1]
    bent = (atom for place in places for atom in place.atoms(sympy.Function))
    if lookups_in(places) or any(axes_in(atom) & set(summed) for atom in bent):
        raise NotInlinedError([array])
    return element


def named(graph: Graph, wish: str, size: Size) -> Size:
    """A symbol for a size that the host computes, so that products of such sizes stay short."""
    if size.is_Atom:
        return size
    for symbol, source in graph.sources.items():
        if source == size:
            return symbol
    return graph.computed(wish, size)


def moving(index: Sequence[Size]) -> tuple[Axis, ...]:
    """Without the zeros that stand for axes of size 1."""
    return tuple(axis for axis in index if axis != 0)


def vector_of(dtype: torch.dtype) -> int:
    """The elements in the widest load."""
    return 16 // dtype.itemsize
