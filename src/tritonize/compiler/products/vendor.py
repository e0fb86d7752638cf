"""Leave a convolution to PyTorch, with what is around it in our kernels."""

import dataclasses

from tritonize.graph.nodes import Graph, Node, Value, View
from tritonize.graph.sizes import Size


def around_vendor(node: Node, graph: Graph, channels_last: bool) -> list[Node]:
    """The same result from several nodes.

    cuDNN computes with channels last, and otherwise transposes on the way in and out; PyTorch then
    adds the bias in a pass of its own. As nodes, all three join the kernels that are there anyway.
    """
    (result,), args, nodes = node.results, dict(node.args), []
    order = (0, *range(2, len(result.shape)), 1) if channels_last else result.order

    def like(model: Value, shape: tuple[Size, ...], order: tuple[int, ...], name: str) -> Value:
        return Value(shape, model.dtype, order, name, model.origin)

    for key in ("input", "weight") if channels_last else ():
        if args[key].order != order:
            turned = like(args[key], args[key].shape, order, f"{args[key].name or key}_turned")
            nodes.append(Node("clone", {"self": args[key]}, [turned]))
            args[key] = turned
    is_followed = any(result in other.args.values() for other in graph.nodes)
    bias = args["bias"] if channels_last or is_followed else None
    if bias is None and order == result.order:
        return [*nodes, dataclasses.replace(node, args=args)]
    raw = like(result, result.shape, order, "convolved")
    nodes.append(dataclasses.replace(node, args=args | {"bias": None}, results=[raw]))
    if bias is None:
        return [*nodes, Node("clone", {"self": raw}, [result])]
    one = result.shape[1] ** 0
    shape = (result.shape[1], *[one] * (len(result.shape) - 2))
    column = Value(shape, bias.dtype, tuple(range(len(shape))))
    nodes.append(Node("view", {"self": bias, "view": View("reshape", (shape,))}, [column]))
    return [*nodes, Node("add", {"self": raw, "other": column}, [result])]
