"""Which half tensors must be rounded as eager PyTorch rounds them.

Elsewhere float32 is kept, which is only closer to the truth. But before a jump, such as `round` or
a comparison, that small difference would become a whole step.
"""

from tritonize.compiler.expr import HALVES
from tritonize.compiler.lower.elementwise import STEPPED
from tritonize.graph.nodes import Graph, Node, Output, Value, leaves


def rounded_values(graph: Graph) -> set[Value]:
    used = {item.base for item in leaves(graph.result) if isinstance(item, Output)}
    used |= {value for mutation in graph.mutations for _, value in mutation.parts}
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        operands = [item for item in leaves(node.args) if isinstance(item, Value)]
        results = [item for item in node.results if item in used]
        if results or node.name == "item":
            used.update(operands)
            if exact.intersection(results) or _jumps(node, results):
                exact.update(operands)
    return {value for value in exact if value.dtype in HALVES}


def _jumps(node: Node, results: list[Value]) -> bool:
    stepped = node.name in STEPPED or node.name.partition(".")[0] in STEPPED
    return stepped or any(not result.dtype.is_floating_point for result in results)
