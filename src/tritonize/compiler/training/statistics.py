"""When to store a pass's results. Left to the end, each would repeat the work that led to it."""

from collections.abc import Iterable

from tritonize.compiler.library.editing import operands
from tritonize.graph.nodes import Graph, Value
from tritonize.graph.sizes import product


def statistics(graph: Graph) -> set[Value]:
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
