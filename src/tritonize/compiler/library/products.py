"""Gather matrix products that do not depend on each other into one launch."""

from collections import defaultdict
from typing import Any

import sympy
import torch

from tritonize.compiler.library.editing import operands
from tritonize.graph.nodes import Graph, Node, Value, View, leaves
from tritonize.graph.sizes import same
from tritonize.problem.tensors import HALVES

# For each op, the axis of its second factor that is summed over.
_INNER_AXES = {"mm": 0, "matmul": 0, "linear": 1}


def group_products(graph: Graph) -> None:
    levels = _levels(graph)
    groups: dict[tuple[int, torch.dtype], list[Node]] = defaultdict(list)
    for node in filter(_is_product, graph.nodes):
        groups[levels[node], node.results[0].dtype].append(node)
    if all(len(group) == 1 for group in groups.values()):
        return
    leaders = {group[0]: group for group in groups.values()}
    nodes: list[Node] = []
    for node in sorted(graph.nodes, key=lambda node: (levels[node], _is_product(node))):
        if len(leaders.get(node, ())) > 1:
            nodes += _launch(leaders[node])
        elif node in leaders or not _is_product(node):
            nodes.append(node)
    graph.nodes[:] = nodes


def _is_product(node: Node) -> bool:
    # PyTorch adds a bias before it rounds. Added afterwards, it would lose the digits that cancel.
    if node.name not in _INNER_AXES or node.args.get("bias") is not None:
        return False
    (a, b), (result,) = operands(node), node.results
    return (
        result.dtype in HALVES
        and a.dtype == b.dtype == result.dtype
        and len(a.shape) == len(b.shape) == 2
        and same(a.shape[1], b.shape[_INNER_AXES[node.name]])
    )


def _levels(graph: Graph) -> dict[Node, int]:
    """How many products, one after another, each node has to wait for."""
    levels: dict[Node, int] = {}
    ready: dict[Any, int] = {}
    for node in graph.nodes:
        # A size that depends on data is waited for too, and so is the last use of hidden state.
        needs = [*operands(node), *_symbols(node) & graph.unknown, *["state"] * _has_state(node)]
        levels[node] = max((ready.get(need, 0) for need in needs), default=0)
        for need in needs:
            ready.setdefault(need, 0 if isinstance(need, Value) else levels[node])
        if _has_state(node):
            ready["state"] = levels[node]
        ready |= dict.fromkeys(node.results, levels[node] + _is_product(node))
    return levels


def _symbols(node: Node) -> set[sympy.Basic]:
    items = leaves([node.args, node.results])
    parts = leaves([x.args if isinstance(x, View) else getattr(x, "shape", x) for x in items])
    return {symbol for x in parts if isinstance(x, sympy.Basic) for symbol in x.free_symbols}


def _has_state(node: Node) -> bool:
    op = node.op
    return bool(op) and (op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags)


def _launch(group: list[Node]) -> list[Node]:
    views = []
    call = Node("grouped_lists", {"a": [], "b": []}, [], group[0].op, returns_sequence=True)
    for node in group:
        a, b = operands(node)
        if _INNER_AXES[node.name]:
            turned = Value(b.shape[::-1], b.dtype, b.order[::-1])
            views.append(Node("view", {"self": b, "view": View("permute", ((1, 0),))}, [turned]))
            b = turned
        call.args["a"].append(a)
        call.args["b"].append(b)
        call.results += node.results
    return [*views, call]
