"""Share long reductions among programs when there are too few rows to fill the GPU."""

import dataclasses

import sympy

from tritonize.compiler.addresses import reduces_columns
from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Buffer, Expr, load, reduce, walk
from tritonize.compiler.plan import Kernel, Store
from tritonize.graph.nodes import Graph, Node
from tritonize.graph.sizes import Div, new_axis, product

# By (reduces columns, takes one pass): rows that are too few, and a length worth splitting.
# A program takes one row, but 32 columns or more.
_STARVED = {
    (False, True): (512, 2**15),
    (False, False): (128, 2**17),
    (True, True): (2**15, 2**10),
    (True, False): (2**12, 2**12),
}


def takes_one_pass(kernel: Kernel) -> bool:
    """Whether no reduction waits for another, and only their results are stored."""
    inside = walk(reduction.args[0] for reduction in kernel.find("reduce"))
    return not any(expr.op in ("reduce", "scan") for expr in inside) and not any(
        store.axes & set(kernel.inner) for store in kernel.stores
    )


def is_starved(kernel: Kernel, graph: Graph) -> bool:
    """Whether, at the example's size, splitting is worth the extra launches and passes."""
    rows, cols = graph.example(kernel.rows), graph.example(kernel.cols)
    most_rows, least_cols = _STARVED[reduces_columns(kernel), takes_one_pass(kernel)]
    return rows < most_rows and cols >= least_cols and rows * cols >= 2**17


def is_starved_scan(node: Node, graph: Graph) -> bool:
    """Whether a scan has too few rows for its length. A row is never shared among programs."""
    shape = node.results[0].shape
    cols = graph.example(shape[node.args["dim"]]) if shape else 1
    return cols >= 2**16 and graph.example(product(shape)) < 32 * cols


def split(kernel: Kernel, graph: Graph) -> list[Kernel]:
    """A kernel that reduces parts of each row, and one that combines them, in a fixed order."""
    columns, names = reduces_columns(kernel), graph.names
    shortest, wanted = (128, 2**17) if columns else (8192, 4096)
    limits = Div(kernel.cols, shortest), Div(wanted, sympy.Max(kernel.rows, 1))
    count = sympy.Symbol(names.fresh("splits"), integer=True, positive=True)
    graph.sources[count] = sympy.Max(1, sympy.Min(*limits, *[1024] * columns))
    graph.examples[count] = graph.example(graph.sources[count])

    part = new_axis(count)
    index = (part, *kernel.outer) if columns else (*kernel.outer, part)
    shape, order = tuple(axis.size for axis in index), tuple(range(len(index)))
    stores, combined = [], dict[Expr, Expr]()
    for reduction in kernel.find("reduce"):
        kind, label = reduction.detail[0], kernel.labels.get(reduction, Label())
        buffer = Buffer(names.fresh(f"partial_{label.name or kind}"), shape, reduction.dtype, order)
        stores.append(Store(buffer, index, reduction, label.origin))
        combined[reduction] = reduce(
            "sum" if kind == "count" else kind, load(buffer, index), [part]
        )
    return [
        dataclasses.replace(kernel, stores=tuple(stores), split=part),
        kernel.rewritten({}, combined, inner=(part,), combines=True),
    ]
