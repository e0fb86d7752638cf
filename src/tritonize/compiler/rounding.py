"""Which tensors must be rounded as eager PyTorch rounds them.

Elsewhere more bits are kept, which is only closer to the truth.
"""

from collections.abc import Iterable

import sympy

from tritonize.compiler.lower.elementwise import STEPPED
from tritonize.graph.nodes import Graph, Node, Output, Value, leaves
from tritonize.problem.tensors import HALVES

_SHIFTING = {"softmax", "log_softmax", "logsumexp", "cross_entropy_loss"}
_ENDS_IN_RATIO_OR_ROOT = {
    *("div", "reciprocal", "sqrt", "pow", "mean", "var", "std", "linalg_vector_norm"),
    *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}


def shifted_values(nodes: Iterable[Node]) -> set[Value]:
    """Those from which their maximum is subtracted. `exp` would magnify what did not cancel."""
    users: dict[Value, set[str]] = {}
    for node in nodes:
        if isinstance(first := node.args.get("self"), Value):
            users.setdefault(first, set()).add(_bare_name(node))
    return {
        value
        for value, ops in users.items()
        if ops & _SHIFTING or ("sub" in ops and ops & {"max", "amax"})
    }


def rounded_values(graph: Graph) -> set[Value]:
    """The half tensors that are rounded even where they are not stored."""
    return {value for value in _before_jumps(graph) if value.dtype in HALVES}


def exact_values(graph: Graph) -> set[Value]:
    """The ratios and roots that must be right to the last bit, as in `floor(x / x)`."""
    before = _before_jumps(graph)
    return {
        value
        for node in graph.nodes
        if _bare_name(node) in _ENDS_IN_RATIO_OR_ROOT and not _divides_by_constant(node)
        for value in node.results
        if value in before
    }


def _divides_by_constant(node: Node) -> bool:
    """On a GPU, PyTorch and Triton alike multiply by its reciprocal."""
    return _bare_name(node) == "div" and not isinstance(node.args["other"], Value | sympy.Basic)


def _before_jumps(graph: Graph) -> set[Value]:
    """What leads to a jump, such as `round`, where a last bit would be a whole step."""
    used = {item.base for item in leaves(graph.result) if isinstance(item, Output)}
    used |= {value for mutation in graph.mutations for _, value in mutation.parts}
    before: set[Value] = set()
    for node in reversed(graph.nodes):
        operands = [item for item in leaves(node.args) if isinstance(item, Value)]
        results = [item for item in node.results if item in used]
        if results or node.name == "item":
            used.update(operands)
            if before.intersection(results) or _jumps(node, results):
                before.update(operands)
    return before


def _bare_name(node: Node) -> str:
    return node.name.partition(".")[0].lstrip("_")


def _jumps(node: Node, results: list[Value]) -> bool:
    stepped = node.name in STEPPED or node.name.partition(".")[0] in STEPPED
    return stepped or any(not result.dtype.is_floating_point for result in results)
