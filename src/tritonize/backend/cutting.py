"""Cut a graph into stretches for the compiler, and calls between them that PyTorch makes itself.

A change of grad mode or autocast is such a call, so each stretch runs under one set of modes.
"""

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx

from tritonize.compat import torch_dynamo
from tritonize.compat.fake import SYMBOLIC
from tritonize.compat.torch_dynamo import example_of
from tritonize.graph.nodes import leaves

# They act on autograd's state, or on the memory behind a tensor.
_NOT_REPLAYED = {
    *("requires_grad_", "retain_grad", "register_hook", "backward", "grad", "detach_", "set_"),
    *("resize_", "resize_as_", "as_strided", "as_strided_", "record_stream", "item", "tolist"),
}


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [item for item in leaves(example_of(node)) if isinstance(item, torch.Tensor)]


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", None) or str(node.target)


def device_of(nodes: Sequence[fx.Node]) -> torch.device:
    devices = [tensor.device for node in nodes for tensor in tensors_of(node)]
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def is_taken(node: fx.Node, device: torch.device) -> bool:
    if node.op not in ("call_function", "call_method") or name_of(node) in _NOT_REPLAYED:
        return False
    if torch_dynamo.is_foreign(node.target) or torch_dynamo.depends_on_data(node):
        return False
    parts = [*node.all_input_nodes, *[node] * (node.target is not operator.setitem)]
    examples = [[x for x in leaves(example_of(part)) if x is not None] for part in parts]
    return all(examples) and all(_is_plain(item, device) for item in leaves(examples))


def _is_plain(example: Any, device: torch.device) -> bool:
    if isinstance(example, torch.Tensor):
        return example.device == device and torch_dynamo.is_ordinary(example)
    return isinstance(example, (int, float, *SYMBOLIC))


def _can_go_first(node: fx.Node) -> bool:
    """Dynamo passes a float that varies as a tensor. Reading it need not end a stretch.

    Any other tensor may be written to first, through an alias that the graph does not show.
    """
    if node.op != "call_method" or node.target != "item":
        return node.op == "get_attr"
    (source,) = node.all_input_nodes
    return torch_dynamo.stands_for_a_float(source)


def cut(
    nodes: Sequence[fx.Node], device: torch.device, barred: Container[fx.Node] = ()
) -> list[fx.Node | list[fx.Node]]:
    """In the order in which they are to run. A list is a stretch."""
    steps: list[fx.Node | list[fx.Node]] = [node for node in nodes if _can_go_first(node)]
    current: set[fx.Node] = set()
    for node in nodes:
        if _can_go_first(node) or torch_dynamo.is_logging(node):
            continue
        # Sequences do not pass into a stretch, so they are taken apart where they are made.
        sequences = [x for x in node.all_input_nodes if isinstance(example_of(x), list | tuple)]
        is_near = all(x in current for x in sequences)
        if node in barred or not is_near or not is_taken(node, device):
            current.clear()
            steps.append(node)
            continue
        if steps and isinstance(steps[-1], list):
            steps[-1].append(node)
        else:
            steps.append([node])
        current.add(node)
    return steps


def left_ops(steps: Sequence[fx.Node | list[fx.Node]]) -> list[str]:
    """The calls between stretches that do work on tensors."""
    calls = [x for x in steps if isinstance(x, fx.Node) and not _can_go_first(x)]
    working = [x for x in calls if any(map(tensors_of, [x, *x.all_input_nodes]))]
    return [name_of(node) for node in working if node.target is not operator.getitem]


def edges_of(nodes: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What a stretch reads from outside, and what is read of it."""
    inside = set(nodes)
    inputs = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    return list(inputs), [node for node in nodes if not inside.issuperset(node.users)]


def joined(
    root: torch.nn.Module,
    inputs: Sequence[fx.Node],
    steps: Sequence[fx.Node | list[fx.Node]],
    result: Any,
    runner: Callable[[list[fx.Node]], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """A function that takes the steps in turn. `runner` gives the function for a stretch."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input{k}") for k, node in enumerate(inputs)}
    for k, step in enumerate(steps):
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            continue
        assert runner is not None
        taken, given = edges_of(step)
        call = graph.call_function(_named(runner(step), k), tuple(copies[x] for x in taken))
        for position, node in enumerate(given):
            copies[node] = graph.call_function(operator.getitem, (call, position))
    graph.output(fx.map_arg(result, copies.__getitem__))
    return fx.GraphModule(root, graph).forward


def _named(call: Callable[..., Any], position: int) -> Callable[..., Any]:
    """FX prints a call by the name of its function."""

    def stretch(*args: Any) -> Any:
        return call(*args)

    stretch.__name__ = f"stretch{position}"
    return stretch
