"""Attention whose heads are too wide for the library's kernel, as two matmuls and a softmax."""

from typing import Any

import sympy

from tritonize.compiler.library.contractions import plain
from tritonize.graph.nodes import Graph, Node, Value, View
from tritonize.graph.sizes import Power, Size, same


def is_plain_attention(node: Node, graph: Graph) -> bool:
    args = node.args
    if node.name != "scaled_dot_product_attention":
        return False
    if args["attn_mask"] or args["dropout_p"] != 0 or args["is_causal"] or args["enable_gqa"]:
        return False
    return all(
        [*map(graph.example, x.shape)] == [*map(graph.example, shape)]
        for x, shape in _operands(node)
    )


def _operands(node: Node) -> list[tuple[Value, tuple[Size, ...]]]:
    """Each with the shape that it has if nothing broadcasts, which capture has left open."""
    q, k, v = (node.args[key] for key in ("query", "key", "value"))
    *batch, queries, width = node.results[0].shape
    keys, depth = k.shape[-2], q.shape[-1]
    return [(q, (*batch, queries, depth)), (k, (*batch, keys, depth)), (v, (*batch, keys, width))]


def written_out(node: Node, graph: Graph) -> list[Node]:
    """The same result from several nodes. They store the scores, as attention's kernels do not."""
    (result,), nodes = node.results, []

    def add(op: str, name: str | None, shape: tuple[Size, ...], **args: Any) -> Value:
        made = Value(shape, result.dtype, tuple(range(len(shape))), name, result.origin)
        nodes.append(Node(op, args, [made], tf32=node.tf32))
        return made

    def fitted(x: Value, shape: tuple[Size, ...]) -> Value:
        for size, wanted in zip(x.shape, shape, strict=True):
            if not same(size, wanted):
                graph.assume(sympy.Eq(size, wanted))
        return add("view", x.name, shape, self=x, view=View("expand", (shape,)))

    q, k, v = (fitted(x, shape) for x, shape in _operands(node))
    dims, shape = plain(k).transposed.dims, (*q.shape[:-1], k.shape[-2])
    k = add("view", k.name, tuple(k.shape[d] for d in dims), self=k, view=View("permute", (dims,)))
    if (scale := node.args["scale"]) is None:
        scale = Power(q.shape[-1], -0.5)
        if q.shape[-1].free_symbols:
            graph.assume(q.shape[-1] > 0)
    scores = add(
        "mul", "scores", shape, self=add("matmul", None, shape, self=q, other=k), other=scale
    )
    weights = add("softmax", "weights", shape, self=scores, dim=-1)
    return [*nodes, Node("matmul", {"self": weights, "other": v}, [result], tf32=node.tf32)]
