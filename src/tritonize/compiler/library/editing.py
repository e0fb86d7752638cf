"""What the rewrites of a graph share."""

from typing import Any

import torch

from tritonize.graph.nodes import Graph, Node, Output, Value, leaves


def operands(node: Node) -> list[Value]:
    return [item for item in leaves(node.args) if isinstance(item, Value)]


def visible(graph: Graph) -> list[Value]:
    """The values that the caller gets: returned, or written to an input."""
    returned = [item.base for item in leaves(graph.result) if isinstance(item, Output)]
    return returned + [value for mutation in graph.mutations for _, value in mutation.parts]


def value_like(
    model: Value, shape: tuple[Any, ...] | None = None, dtype: torch.dtype | None = None
) -> Value:
    """A new contiguous value that stands on the same line of the user's code."""
    shape = model.shape if shape is None else shape
    return Value(shape, dtype or model.dtype, tuple(range(len(shape))), origin=model.origin)
