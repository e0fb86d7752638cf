"""Partition one pass of a training step, which has many results and many small sums."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tritonize.compiler.arrays import Reader
from tritonize.compiler.kernels import merged
from tritonize.compiler.library.editing import operands, visible
from tritonize.compiler.lower import elementwise, gradients, op_name
from tritonize.compiler.partition import Partition, drop_unread_stores
from tritonize.compiler.plan import Kernel
from tritonize.compiler.products.routes import Routes
from tritonize.compiler.sweeps import by_rows, join_column_sums
from tritonize.graph.nodes import Graph, Value
from tritonize.graph.sizes import product
from tritonize.problem.tensors import HALVES

_SMALL = 2**16
_LOCAL = {*elementwise.LOWERINGS, *gradients.CHEAP}


class PassPartition(Partition):
    def __init__(self, graph: Graph, saved: Sequence[Value] = ()) -> None:
        """`saved` are returned after the graph's results."""
        super().__init__(graph)
        self.saved = saved
        # Statistics must be of the very values that the backward pass will read.
        self.rounded |= {value for value in saved if value.dtype in HALVES}

    def add_all(self, routes: Routes) -> None:
        """Results are stored as they come. At the end, each would repeat the work before it."""
        wishes = dict.fromkeys(visible(self.graph), "out")
        for mutation in self.graph.mutations:
            name = f"new_{self.plan.inputs[mutation.target].name}"
            wishes |= {value: name for _, value in mutation.parts}
        wishes = dict.fromkeys(_shared_unpooled(self.graph), "unpooled") | wishes
        wanted = {*self.saved, *wishes}
        small, waiting = _statistics(self.graph), list[Value]()
        for node in self.graph.nodes:
            count = len(self.plan.steps)
            self.add_by(routes.get(node), node)
            for value in (x for x in node.results if x in wanted):
                wishes.setdefault(value, f"saved_{op_name(node).strip('_')}")
                if value in small:
                    waiting.append(value)
                else:
                    self.ref(value, wishes[value])
            while waiting and len(self.plan.steps) > count:
                self.ref(value := waiting.pop(), wishes[value])
        for value in reversed(waiting):
            self.ref(value, wishes[value])

    def add_results(self, also: Sequence[Value] = ()) -> None:
        super().add_results([*self.saved, *also])

    def schedule(self) -> None:
        join_column_sums(self.plan)
        drop_unread_stores(self.plan)
        super().schedule()
        self.plan.steps = [by_rows(step, self.graph) for step in self.plan.steps]

    def reader(self) -> Reader:
        return Reader(self.buffers, self.inlined, picks_freely=True)

    def merged(self, first: Kernel, second: Kernel) -> Kernel | None:
        are_small = all(
            each.inner
            and not (each.rows * each.cols).free_symbols & self.graph.unknown
            and self.graph.example(each.rows * each.cols) <= _SMALL
            for each in (first, second)
        )
        return merged(first, second, regroups=True, are_small=are_small)


def _statistics(graph: Graph) -> set[Value]:
    """The results of reductions, and what follows from those without growing.

    They wait for the kernel that uses them, which has them in registers anyway.
    """

    def largest(values: Iterable[Value]) -> int:
        return max((graph.example(product(value.shape)) for value in values), default=0)

    found: set[Value] = set()
    for node in graph.nodes:
        sources = operands(node)
        for value in (x for x in node.results if isinstance(x, Value)):
            shrinks = largest([value]) < largest(sources) and node.name != "view"
            if shrinks or largest([value]) <= largest(found.intersection(sources)):
                found.add(value)
    return found


def _shared_unpooled(graph: Graph) -> list[Value]:
    """Gradients of pools, where several ops come to read them. Each would search every window."""
    readers = Counter(x for node in graph.nodes for x in set(operands(node)))
    unpooled, shared = set[Value](), []
    for node in graph.nodes:
        follows = unpooled.intersection(operands(node)) and node.name.partition(".")[0] in _LOCAL
        if follows or node.name.endswith("unpool"):
            value = node.results[0]
            if readers[value] > 1:
                shared.append(value)
            else:
                unpooled.add(value)
    return shared
