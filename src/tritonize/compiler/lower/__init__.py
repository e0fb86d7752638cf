"""Give each op of a graph its meaning as an Array. An op is one row of a table."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tritonize.compat.fake import keyword_names
from tritonize.compiler.arrays import Array, UnsupportedError
from tritonize.compiler.lower import (
    creation,
    elementwise,
    gradients,
    indexing,
    layout,
    likelihoods,
    losses,
    normalization,
    pooling,
    reductions,
    scans,
)
from tritonize.compiler.lower.call import Call, Lowering
from tritonize.graph.nodes import Node, Value, leaves, map_leaves

LOWERINGS: dict[str, Lowering] = {
    **elementwise.LOWERINGS,
    **creation.LOWERINGS,
    **layout.LOWERINGS,
    **reductions.LOWERINGS,
    **normalization.LOWERINGS,
    **scans.LOWERINGS,
    **indexing.LOWERINGS,
    **likelihoods.LOWERINGS,
    **pooling.LOWERINGS,
    **losses.LOWERINGS,
    **gradients.LOWERINGS,
}
"""By ATen name. A name with its overload, such as "max.dim", goes before the bare one."""

DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def op_name(node: Node) -> str:
    """What to call its result. The cast that ends a rule of `graph/parts` stands for the op."""
    return node.detail if node.name == "retype" and node.detail else node.name.partition(".")[0]


def lower(node: Node, arrays: Mapping[Value, Array], new_seed: Callable[[], Array]) -> list[Array]:
    """One array for each result of the node, or UnsupportedError."""
    lowering = LOWERINGS.get(node.name) or LOWERINGS.get(node.name.partition(".")[0])
    parts = list(leaves([node.args, node.results]))
    if lowering is None or any(
        isinstance(part, complex | torch.Generator)
        or (isinstance(part, Value) and part.dtype not in DTYPES)
        for part in parts
    ):
        raise UnsupportedError
    is_empty = any(isinstance(part, Value) and 0 in part.shape for part in parts)
    if is_empty and op_name(node) in (*normalization.LOWERINGS, *scans.LOWERINGS):
        raise UnsupportedError  # A row that never has an element gives a kernel nothing to hold.
    keywords = keyword_names(node.op) if node.op else set()
    # An `out=` argument only says where the result goes, and capture has seen to that.
    given: dict[str, Any] = {
        name: map_leaves(item, lambda part: arrays[part] if isinstance(part, Value) else part)
        for name, item in node.args.items()
        if name not in keywords or name not in node.written
    }
    first = node.results[0]
    call = Call(first.shape, first.dtype, first.origin, functools.cache(new_seed))
    positional = [item for name, item in given.items() if name not in keywords]
    bodies = lowering(call, *positional, **{k: v for k, v in given.items() if k in keywords})
    return [
        Array(v.shape, v.dtype, body, v.order, v.name, v.origin, op_name(node))
        for v, body in zip(
            node.results, bodies if isinstance(bodies, list) else [bodies], strict=True
        )
    ]
