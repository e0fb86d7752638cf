"""Reduce in two steps, where rows are too few to fill the GPU or lie in pieces in memory."""

import dataclasses
import math
from collections.abc import Container, Iterable

import sympy

from tritonize.compiler.arrays import Index, Label
from tritonize.compiler.emit.pairs import NOWHERE, all_pairs, kind_of, tally
from tritonize.compiler.expr import Buffer, Expr, const, load, reduce, walk, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.plan import Kernel, Store
from tritonize.compiler.traffic import by_steps, inner_runs, reads_windows, reduces_columns
from tritonize.graph.nodes import Graph, Node
from tritonize.graph.sizes import Axis, Div, Size, new_axis, product

# By (reduces columns, takes one pass): rows that are too few, and a length worth splitting.
# A program takes one row, but 32 columns or more.
_STARVED = {
    (False, True): (512, 2**15),
    (False, False): (128, 2**17),
    (True, True): (2**15, 2**10),
    (True, False): (2**15, 2**12),
}
_LEAST_ELEMENTS = 2**17
# One multiprocessor reads several elements in the time that it takes to draw one.
_DRAW_COST = 4
_MOST_PARTS = 4096
# Up to here, neighbours in memory are too few to make a row of their own.
_LONGEST_GATHER = 256


def can_split(kernel: Kernel) -> bool:
    """Whether it takes one pass, once the second of each pair rides with the first."""
    return takes_one_pass(kernel, all_pairs(kernel).values())


def takes_one_pass(kernel: Kernel, riders: Container[Expr] = ()) -> bool:
    """Whether no reduction waits for another, and only their results are stored."""
    inside = walk(each.args[0] for each in kernel.find("reduce") if each not in riders)
    return not any(expr.op in ("reduce", "scan") for expr in inside) and not any(
        store.axes & set(kernel.inner) for store in kernel.stores
    )


def is_starved(kernel: Kernel, graph: Graph) -> bool:
    """Whether, at the example's size, splitting is worth the extra launches and passes."""
    if reads_windows(kernel) and not can_split(kernel) and graph.example(kernel.cols) > 2048:
        return True  # each pass would read every window again
    return _has_few_rows(kernel, graph) or _long_run(kernel, graph) is not None


def _has_few_rows(kernel: Kernel, graph: Graph) -> bool:
    rows, cols = graph.example(kernel.rows), graph.example(kernel.cols)
    most_rows, least_cols = _STARVED[reduces_columns(kernel), can_split(kernel)]
    work = rows * cols * (_DRAW_COST if kernel.find("random") else 1)
    return rows < most_rows and cols >= least_cols and work >= _LEAST_ELEMENTS


def is_starved_scan(node: Node, graph: Graph) -> bool:
    """Whether a scan has too few rows for its length. A row is never shared among programs."""
    shape = node.results[0].shape
    cols = graph.example(shape[node.args["dim"]]) if shape else 1
    return cols >= 2**16 and graph.example(product(shape)) < 32 * cols


def _long_run(kernel: Kernel, graph: Graph) -> tuple[Axis, ...] | None:
    """The inner axes to reduce first, where that spares a division or a gather an element.

    The other inner axes then count as rows, and a second kernel reduces along them.
    """
    cols = graph.example(kernel.cols)
    if len(kernel.inner) < 2 or graph.example(kernel.rows) * cols < _LEAST_ELEMENTS:
        return None
    runs = inner_runs(kernel, graph)
    length, longest = max(((graph.example(_count(run)), run) for run in runs), key=lambda x: x[0])
    if len(runs) == 1 or cols > length * _MOST_PARTS:
        return None
    if longest is not runs[-1] and graph.example(_count(runs[-1])) <= _LONGEST_GATHER:
        return longest if length >= 256 else None
    # A row that L2 holds from one pass to the next is worth its divisions.
    return longest if length >= 1024 and (cols > 2**16 or can_split(kernel)) else None


def _count(axes: Iterable[Axis]) -> Size:
    return product(axis.size for axis in axes)


def split(kernel: Kernel, graph: Graph) -> list[Kernel]:
    """Kernels that reduce parts of each row, and then combine them in a fixed order."""
    if not can_split(kernel):
        return [kernel]
    if not (run := _long_run(kernel, graph)):
        return _share_rows(kernel, graph)
    parts = tuple(axis for axis in kernel.inner if axis not in run)
    index = by_steps(kernel, kernel.outer + parts, graph)
    stores, combined = partial_results(kernel, graph, index, parts, _count(run))
    first = dataclasses.replace(kernel, stores=stores).rewritten(
        {}, over=lambda axes: run, outer=index, inner=run
    )
    firsts = _share_rows(first, graph) if _has_few_rows(first, graph) else [first]
    return [*firsts, kernel.rewritten({}, combined, inner=parts)]


def _share_rows(kernel: Kernel, graph: Graph) -> list[Kernel]:
    """Programs take turns at the blocks of a row."""
    columns = reduces_columns(kernel)
    shortest, wanted = (128, 2**17) if columns else (8192, 4096)
    enough = Div(wanted, sympy.Max(kernel.rows, 1))
    if columns:  # Short programs leave the GPU idle for less time at the end.
        enough = sympy.Min(sympy.Max(enough, Div(kernel.cols, 256)), 1024)
    count = sympy.Max(1, sympy.Min(Div(kernel.cols, shortest), enough))
    part = new_axis(graph.computed("splits", count, positive=True))
    index = (part, *by_steps(kernel, kernel.outer, graph)) if columns else (*kernel.outer, part)
    stores, combined = partial_results(kernel, graph, index, (part,))
    return [
        dataclasses.replace(kernel, stores=stores, split=part),
        kernel.rewritten({}, combined, inner=(part,), combines=True),
    ]


def partial_results(
    kernel: Kernel, graph: Graph, index: Index, parts: tuple[Axis, ...], length: Size | None = None
) -> tuple[tuple[Store, ...], dict[Expr, Expr]]:
    """What each part of a row stores at `index`, and each reduction in terms of those stores.

    The stored reductions still run over the kernel's inner axes, which the caller narrows to a
    part. `length` is that of every part; None if they differ.
    """
    shape, order = tuple(axis.size for axis in index), tuple(range(len(index)))
    stores: dict[Expr, Store] = {}

    def partial(value: Expr, label: Label) -> Expr:
        if value not in stores:
            name = graph.names.fresh(f"partial_{label.name or value.detail[0]}")
            buffer = Buffer(name, shape, value.dtype, order)
            stores[value] = Store(buffer, index, value, label.origin)
        return load(stores[value].buffer, index)

    combined: dict[Expr, Expr] = {}
    leaders = {second: first for first, second in all_pairs(kernel).items()}
    for reduction in kernel.find("reduce"):
        kind, label = reduction.detail[0], kernel.labels.get(reduction, Label())
        if (first := leaders.get(reduction)) is None:
            term = partial(reduction, label)
        else:
            own, whole = partial(first, label), combined[first]
            if kind_of(first, reduction) == "place":
                term = where(f.attains(own, whole), partial(reduction, label), NOWHERE)
            elif kind_of(first, reduction) == "exponentials":
                term = where(f.equal(own, -math.inf), 0, partial(reduction, label))
                term *= f.exp(own - whole)
            else:
                # A part's deviations are from its own mean, which has a deviation of its own.
                if length is None:
                    divisor = f.maximum(tally(first), 1)
                    seen = partial(tally(first), Label("count", label.origin))
                else:
                    divisor = seen = const(length, own.dtype)
                centred = first.args[0] - first / divisor
                squares = reduce("sum", centred * centred, first.detail[1])
                kernel.labels.setdefault(squares, label)
                gap = own / f.maximum(seen, 1) - whole / const(kernel.cols, own.dtype)
                term = partial(squares, label) + gap * (gap * seen)
        combined[reduction] = reduce("sum" if kind == "count" else kind, term, parts)
    return tuple(stores.values()), combined
