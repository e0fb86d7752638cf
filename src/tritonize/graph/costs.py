"""What a reference must cost, however it is implemented."""

from tritonize.graph.nodes import Graph, Node, Output, Value, leaves
from tritonize.graph.sizes import product

# These look at a tensor's shape, or overwrite it, and not at its values.
_BLIND = {"copy", "fill", "zero", "uniform", "normal", "new_zeros", "new_ones", "new_full"}


def compulsory_bytes(graph: Graph) -> int:
    """Each element of an input that is used, read once, and each result written once."""

    def size(value: Value) -> int:
        return graph.example(product(value.shape)) * value.dtype.itemsize

    users: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        name = node.name.partition(".")[0]
        blind = name in _BLIND or name.endswith("_like")
        for item in leaves(list(node.args.values())[blind:]):
            if isinstance(item, Value) and not (
                node.name == "update" and item is node.args["self"]
            ):
                users.setdefault(item, []).append(node)

    def read(value: Value) -> int:
        """Views may overlap, so this is exact only for one view, or for those that cover it all."""
        nodes = users.get(value, [])
        parts = [read(node.results[0]) if node.name == "view" else size(value) for node in nodes]
        return min(size(value), sum(parts))

    inputs = [item.value for item in graph.inputs if isinstance(item.value, Value)]
    results = {item.base for item in leaves(graph.result) if isinstance(item, Output)} - set(inputs)
    written = [*results, *(value for mutation in graph.mutations for _, value in mutation.parts)]
    return sum(map(read, inputs)) + sum(map(size, written))
