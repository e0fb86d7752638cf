"""Which tensors must be rounded as eager PyTorch rounds them.

Elsewhere more bits are kept, which is only closer to the truth.
"""

from collections.abc import Iterable

import sympy
import torch

from tritonize.compiler.lower.elementwise import STEPPED
from tritonize.graph.nodes import Graph, Node, Output, Value, leaves
from tritonize.problem.tensors import HALVES

_SHIFTING = {"softmax", "log_softmax", "logsumexp", "cross_entropy_loss"}
_ENDS_IN_RATIO_OR_ROOT = {
    *("reciprocal", "sqrt", "pow", "linalg_vector_norm"),
    *("mean", "var", "std", "var_mean", "std_mean"),
    *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}
_ADDING = {"add", "sub", "rsub"}
_PASSING_ON = {"view", "clone", "to", "to_copy", "type_as", "neg"}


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


def added_halves(graph: Graph) -> set[Value]:
    """Those of `rounded_values` that are added next, and what they were cast from.

    A GPU would fuse a product among them with that addition, and skip its rounding.
    """
    before = _before_jumps(graph)
    added: set[Value] = set()
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        name, operands = _bare_name(node), _operands(node)
        is_passed_on = name in _PASSING_ON and added.intersection(node.results)
        if is_passed_on or (name in _ADDING and before.intersection(node.results)):
            added.update(operands)
            becomes_half = is_passed_on and found.intersection(node.results)
            found.update(x for x in operands if becomes_half or x.dtype in HALVES)
    return found


def exact_values(graph: Graph) -> set[Value]:
    """The ratios and roots that are rounded to nearest, so that `floor(x / x)` is 1.

    One before a jump takes all of its kind with it: in `x / y - floor(x / y)` the two must agree.
    """
    before = _before_jumps(graph, graph.backward.gradients.values() if graph.backward else ())
    nodes = [x for x in graph.nodes if _is_approximate(x) and x.results[0].dtype != torch.float64]
    kinds = {_bare_name(node) for node in nodes if before.intersection(node.results)}
    return {value for node in nodes if _bare_name(node) in kinds for value in node.results}


def _is_approximate(node: Node) -> bool:
    """A constant divisor does not count: on a GPU, PyTorch too multiplies by its reciprocal."""
    if _bare_name(node) == "div":
        _, divisor, *_ = node.args.values()
        return isinstance(divisor, Value | sympy.Basic)
    return _bare_name(node) in _ENDS_IN_RATIO_OR_ROOT


def _before_jumps(graph: Graph, gradients: Iterable[Output | None] = ()) -> set[Value]:
    """What leads to a jump, such as `round`, where a last bit would be a whole step."""
    used = {item.base for item in leaves([graph.result, *gradients]) if isinstance(item, Output)}
    used |= {value for mutation in graph.mutations for _, value in mutation.parts}
    before: set[Value] = set()
    for node in reversed(graph.nodes):
        results = [item for item in node.results if item in used]
        if results or node.name == "item":
            used.update(_operands(node))
            if before.intersection(results) or _jumps(node, results):
                before.update(_operands(node))
    return before


def _operands(node: Node) -> list[Value]:
    return [item for item in leaves(node.args) if isinstance(item, Value)]


def _bare_name(node: Node) -> str:
    return node.name.partition(".")[0].lstrip("_")


def _jumps(node: Node, results: list[Value]) -> bool:
    stepped = node.name in STEPPED or node.name.partition(".")[0] in STEPPED
    return stepped or any(not result.dtype.is_floating_point for result in results)
