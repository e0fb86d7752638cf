"""Find the work that inlining would make a kernel repeat, at the example's size."""

from collections.abc import Iterable

from tritonize.compiler.arrays import Array
from tritonize.compiler.emit.primitives import COSTLY
from tritonize.compiler.expr import Expr, walk
from tritonize.compiler.library.editing import operands, visible
from tritonize.compiler.lower import elementwise, op_name, reductions
from tritonize.compiler.plan import Kernel
from tritonize.graph.nodes import Graph, Node, Value, leaves
from tritonize.graph.sizes import product

# How often a reduction may be run for each of its results. Padding alone stays below that.
_MOST_RUNS = 2
# Rough costs, in one lane's instructions. An H100 runs about 10 while it moves a byte.
_COSTS = {**dict.fromkeys(COSTLY, 20), "random": 70, "load": 4, "const": 0}
_BYTE = 10
_LAUNCH = 10**8
# This much at each point hides behind its own load and store.
_HIDDEN = 8 * _BYTE
# From this length, the last axis has lanes of its own, and they share what is constant along it.
_WIDE = 32
_FEW_PARTS = 32


def is_better_copied(node: Node, graph: Graph) -> bool:
    """Each element of a `cat` or a `stack` runs the code of every part. PyTorch copies them."""
    if op_name(node) not in ("cat", "stack") or len(node.args.get("tensors", ())) <= _FEW_PARTS:
        return False
    joined = node.results[0]
    back = node.args["dim"] % len(joined.shape) - len(joined.shape)
    # A row that holds all the parts of a stack computes each once.
    return op_name(node) == "cat" or not _is_reduced(joined, back, graph)


def _is_reduced(value: Value, back: int, graph: Graph) -> bool:
    """Whether all that comes of `value` is reduced along a dimension, counted from the end."""
    carriers = {value}
    for node in (x for x in graph.nodes if not carriers.isdisjoint(operands(x))):
        dims = {*leaves(node.args.get("dim"))} - {None}
        is_along = not dims or dims & {back, back + len(operands(node)[0].shape)}
        if op_name(node) in elementwise.LOWERINGS:
            carriers.update(node.results)
        elif op_name(node) not in reductions.LOWERINGS or not is_along:
            return False
    return carriers.isdisjoint(visible(graph))


def worth_storing(kernel: Kernel, target: Array, graph: Graph) -> list[Array]:
    """The arrays that `target`'s kernel should load, since it computes each element many times."""
    return _shared_reductions(kernel, target, graph) or _costliest(kernel, target, graph)


def _shared_reductions(kernel: Kernel, target: Array, graph: Graph) -> list[Array]:
    """Each row runs every reduction, even one that it shares through `row // n` or a lookup."""
    owners = dict.fromkeys(kernel.owners(kernel.find("reduce"), target))
    return [x for x in owners if graph.example(kernel.rows) > _MOST_RUNS * _elements(x, graph)]


def _costliest(kernel: Kernel, target: Array, graph: Graph) -> list[Array]:
    """As where windows overlap, or a `cat` has costly parts: if storing them saves enough."""
    axes = kernel.outer + kernel.inner
    if kernel.tiling or not axes or (kernel.rows * kernel.cols).free_symbols & graph.unknown:
        return []
    rows, cols = graph.example(kernel.rows), graph.example(kernel.cols)
    is_wide = graph.example(axes[-1].size) >= _WIDE

    def runs(value: Expr) -> int:
        return rows * cols if value.axes & {*kernel.inner} else rows

    def work(values: Iterable[Expr]) -> int:
        own = (x for x in walk(values) if x.axes and (axes[-1] in x.axes or not is_wide))
        return sum(_COSTS.get(x.op, 1) * runs(x) for x in own)

    least = _HIDDEN * rows * cols + _LAUNCH
    if work(store.value for store in kernel.stores) <= least:
        return []
    elements: dict[Array, list[Expr]] = {}
    for value in walk(store.value for store in kernel.stores):
        owner = value in kernel.labels and kernel.labels[value].owner
        if owner and owner is not target and not owner.is_view:
            elements.setdefault(owner, []).append(value)

    def saving(array: Array) -> int:
        values = elements[array]
        each = max(work([x]) // runs(x) for x in values) + 2 * _BYTE * array.dtype.itemsize
        loads = _COSTS["load"] * sum(map(runs, values))
        return work(values) - each * _elements(array, graph) - loads

    savings = {array: saved for array in elements if (saved := saving(array)) > 0}
    chosen: dict[Array, set[Expr]] = {}
    for array in sorted(savings, key=savings.__getitem__, reverse=True):
        # Where one is computed from another, their savings are the same work.
        own, below = {*elements[array]}, {*walk(elements[array])}
        if all(own.isdisjoint(x) and below.isdisjoint(elements[k]) for k, x in chosen.items()):
            chosen[array] = below
    return [*chosen] if sum(savings[array] for array in chosen) > least else []


def _elements(array: Array, graph: Graph) -> int:
    return graph.example(product(array.shape))
