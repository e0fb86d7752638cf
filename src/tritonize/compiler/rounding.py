"""Which tensors must be rounded as eager PyTorch rounds them.

Elsewhere more bits are kept, which is only closer to the truth.
"""

from collections.abc import Iterable

from tritonize.compiler.lower.elementwise import STEPPED
from tritonize.graph.nodes import Graph, Node, Output, Value, leaves
from tritonize.problem.tensors import HALVES

_SHIFTING = {"softmax", "log_softmax", "logsumexp", "cross_entropy_loss"}


def shifted_values(nodes: Iterable[Node]) -> set[Value]:
    """Those from which their maximum is subtracted. `exp` would magnify what did not cancel."""
    users: dict[Value, set[str]] = {}
    for node in nodes:
        if isinstance(first := node.args.get("self"), Value):
            users.setdefault(first, set()).add(node.name.partition(".")[0].lstrip("_"))
    return {
        value
        for value, ops in users.items()
        if ops & _SHIFTING or ("sub" in ops and ops & {"max", "amax"})
    }


def rounded_values(graph: Graph) -> set[Value]:
    """The half tensors before a jump, such as `round`, where a last bit would be a whole step."""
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
