"""Autocast casts an operand for each op that takes it. Make each cast once, and name it."""

from typing import Any

import torch

from tritonize.compiler.library.editing import visible
from tritonize.graph.nodes import Graph, Node, Value, map_leaves

_SUFFIXES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def share_casts(graph: Graph) -> None:
    """Rewrite the forward pass in place: the half copy of `x` is one value, as `x_bf16`."""
    if graph.autocast not in _SUFFIXES:
        return
    joint = graph.backward
    start = joint.start if joint else len(graph.nodes)
    gradients = [x.base for x in joint.gradients.values() if x] if joint else []
    returned = {*visible(graph), *gradients}
    names = {item.value: item.name for item in graph.inputs}
    for node in reversed(graph.nodes):
        if node.name == "view" and node.results[0] in returned:
            returned.add(node.args["self"])
    casts: dict[tuple[Value, tuple[int, ...]], Value] = {}
    instead: dict[Value, Value] = {}

    def shared(item: Any) -> Any:
        return instead.get(item, item) if isinstance(item, Value) else item

    kept = []
    for place, node in enumerate(graph.nodes):
        node.args = map_leaves(node.args, shared)
        if place < start and _is_cast(node, graph.autocast) and node.results[0] not in returned:
            source, result = node.args["self"], node.results[0]
            first = casts.setdefault((source, result.order), result)
            if first is not result:
                instead[result] = first
                continue
            if name := names.get(source) or source.name:
                result.name = result.name or f"{name}_{_SUFFIXES[graph.autocast]}"
        kept.append(node)
    graph.nodes = kept
    if joint:
        joint.start -= len(instead)


def _is_cast(node: Node, dtype: torch.dtype) -> bool:
    return node.name.partition(".")[0] in ("to", "_to_copy") and node.results[0].dtype == dtype
