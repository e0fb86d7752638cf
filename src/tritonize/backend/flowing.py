"""Which values of a graph a gradient can reach.

Autograd gives zeros to each result of a stretch that gets no gradient, and zero times an infinite
derivative is NaN. So a value that crosses a cut and is beyond reach must cross it detached.
"""

from collections.abc import Sequence

from torch import fx

from tritonize.backend.cutting import name_of, tensors_of
from tritonize.compat.torch_dynamo import example_of, is_written

# They change Dynamo's examples after the fact.
_REWRITING = ("detach_", "requires_grad_")


def beyond_gradients(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that require a gradient, and lead to no result or write that has one."""
    if any(name_of(node) in _REWRITING for node in nodes):
        return set()
    reached: set[fx.Node] = set()
    for node in reversed(nodes):
        tracked = [tensor for tensor in tensors_of(node) if tensor.requires_grad]
        # What is written may be read through an alias, which the graph's edges do not show.
        has_effect = example_of(node) is None or any(map(is_written, tracked))
        if node.op == "output" or has_effect or (tracked and node in reached):
            reached.update([node, *node.all_input_nodes])
    return {
        node
        for node in nodes
        if node not in reached and getattr(example_of(node), "requires_grad", False)
    }
