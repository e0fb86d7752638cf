"""Choose what the forward pass saves. The backward pass computes the rest again.

It is the cheapest cut, in bytes, between what cannot be computed again and what the backward pass
reads. Only work that costs nothing beside a kernel's loads is ever repeated.
"""

from collections.abc import Iterable, Sequence

import networkx

from tritonize.compiler.library.editing import operands, visible
from tritonize.compiler.lower import LOWERINGS, creation, elementwise, gradients, layout
from tritonize.graph.nodes import Graph, Node, Value
from tritonize.graph.sizes import product

_CHEAP = {*elementwise.LOWERINGS, *layout.LOWERINGS, *creation.LOWERINGS, *gradients.CHEAP}
# Else each layer of a residual network would add up all the layers before it again.
_MOST_SOURCES = 3


def needed(nodes: Sequence[Node], wanted: Iterable[Value], given: Iterable[Value]) -> list[Node]:
    """Those that lead from `given` to `wanted`."""
    stops, kept = set(given), []
    open_values = set(wanted) - stops
    for node in reversed(nodes):
        if node.name == "item" or not open_values.isdisjoint(node.results):
            open_values.update(x for x in operands(node) if x not in stops)
            kept.append(node)
    return kept[::-1]


def saved_values(graph: Graph, forward: Sequence[Node], backward: Sequence[Node]) -> list[Value]:
    inputs = [item.value for item in graph.inputs if isinstance(item.value, Value)]
    makers = {x: node for node in forward for x in node.results if isinstance(x, Value)}
    sizes = {x: graph.example(product(x.shape)) * x.dtype.itemsize for x in [*inputs, *makers]}
    again = _repeatable(makers, sizes, kept=_whole(backward, makers) | _compared(backward, makers))
    in_memory = {*inputs, *visible(graph), *_whole(forward, makers)}
    in_memory |= {x for x, node in makers.items() if not _is_among(node, LOWERINGS)}
    overwritten = {mutation.target for mutation in graph.mutations}

    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    pending = [x for node in backward for x in operands(node) if x in sizes]
    flow.add_edges_from(((x, "read"), "sink") for x in pending)
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        # What is not in memory anyway must be written as well as read.
        cost = sizes[value] * (1 if value in in_memory else 2) + 1
        is_view = value in makers and makers[value].name == "view"
        limit = {} if is_view or value in overwritten else {"capacity": cost}
        flow.add_edge((value, "made"), (value, "read"), **limit)
        sources = operands(makers[value]) if value in again else []
        flow.add_edges_from(((x, "read"), (value, "made")) for x in sources)
        flow.add_edges_from([("source", (value, "made"))] * (value not in again))
        pending += sources
    _, (before, after) = networkx.minimum_cut(flow, "source", "sink")
    return [x for x in sizes if (x, "made") in before and (x, "read") in after]


def _is_among(node: Node, names: Iterable[str]) -> bool:
    return node.name in names or node.name.partition(".")[0] in names


def _whole(nodes: Sequence[Node], makers: dict[Value, Node]) -> set[Value]:
    """What these hand to a product or to PyTorch, which read only from memory."""
    views = {x.results[0]: x for x in [*makers.values(), *nodes] if x.name == "view"}
    found = set()
    for value in (x for node in nodes if not _is_among(node, LOWERINGS) for x in operands(node)):
        while value in views:
            value = views[value].args["self"]
        found.add(value)
    return found


def _compared(nodes: Sequence[Node], makers: dict[Value, Node]) -> set[Value]:
    """What these test for equality, as the gradient of a maximum does to find its place.

    Computed again in another kernel, a value may differ in its last bit, and then equal nothing.
    """
    views = {x.results[0]: x for x in [*makers.values(), *nodes] if x.name in ("view", "retype")}
    found = set()
    for node in nodes:
        if node.name in ("eq.Tensor", "ne.Tensor"):
            for value in operands(node):
                while value in views:
                    value = views[value].args["self"]
                found |= {value} if value.dtype.is_floating_point else set()
    return found


def _repeatable(makers: dict[Value, Node], sizes: dict[Value, int], kept: set[Value]) -> set[Value]:
    sources: dict[Value, set[Value]] = {}
    for value, node in makers.items():
        if not _is_among(node, _CHEAP) or node.is_random or value in kept:
            continue
        read = set().union(*(sources.get(x, {x}) for x in operands(node)))
        large = {x for x in read if 8 * sizes[x] >= sizes[value]}
        if len(large) <= _MOST_SOURCES or node.name == "view":
            sources[value] = large
    return set(sources)
