"""What Dynamo leaves on the nodes of its graphs."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import fake_tensor

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_HOOK, _FLEX = "torch.ops.higher_order.register_hook", "torch.ops.higher_order.flex_attention"
# A graph with one of these calls cannot be cut. The first that is found names the cause.
_UNCUTTABLE = {
    # They need autograd's record of every op, and a stretch is one op.
    "a hook or retain_grad on an intermediate value": r"\._?(register_hook|retain_grad)\w*$",
    "a backward pass of its own": r"^(torch\.autograd)?\.(grad|backward)$",
    # Between these calls tensors are wrapped, or belong to another stream.
    "a torch.func transform": r"functorch",
    "forward-mode AD": r"forward_ad|dual_level|_dual\b",
    "a stream": r"streams?\b",
    "a sparse op": r"sparse",
}


def example_of(node: fx.Node) -> Any:
    """Fake tensors and symbolic numbers; None for a call that is made for its effect."""
    return node.meta.get("example_value")


def label_of(number: Any) -> str | None:
    """The same for numbers that Dynamo knows to be equal; None for a constant."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return None
    # The guards of a float that is passed as a tensor may come later, or never.
    is_constant = isinstance(number, torch.SymInt) and number.node.expr.is_number
    return (
        None
        if is_constant
        else str(number.node._expr if isinstance(number, torch.SymFloat) else number.node.expr)
    )


def frames_of(node: fx.Node) -> list[tuple[str, int]]:
    """The files and lines that led to it, the innermost last."""
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def stands_for_a_float(node: fx.Node) -> bool:
    """Whether it is an input that Dynamo itself makes, for each call, from a Python number."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_ordinary(example: torch.Tensor) -> bool:
    is_dense = example.layout == torch.strided and not (example.is_nested or example.is_quantized)
    is_plain = type(example) in (fake_tensor.FakeTensor, torch.Tensor, torch.nn.Parameter)
    return is_dense and is_plain and not example.is_neg()


def is_written(example: torch.Tensor) -> bool:
    """Whether the graph writes to it or to an alias of it, at any point."""
    return not example.is_inference() and example._version > 0


def depends_on_data(node: fx.Node) -> bool:
    """Whether it gives a size or a number that only the values in a tensor decide."""
    return bool(node.meta.get("unbacked_bindings"))


def is_foreign(target: Any) -> bool:
    """A higher-order or a custom op, which may do anything."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith("aten.")
    return isinstance(target, torch._ops.HigherOrderOperator | torch.library.CustomOpDef)


def obstacle_in(nodes: Sequence[fx.Node]) -> str | None:
    """What keeps the whole graph in PyTorch, in the user's terms."""
    calls = {
        node: _full_name(node) for node in nodes if node.op in ("call_function", "call_method")
    }
    # A custom op may have any name.
    names = [x for node, x in calls.items() if not is_foreign(node.target) or x == _HOOK]
    for cause, pattern in _UNCUTTABLE.items():
        if any(re.search(pattern, name) for name in names):
            # It maps its mask with vmap, which the user never wrote.
            is_flex = pattern == "functorch" and _FLEX in calls.values()
            return "flex_attention" if is_flex else cause
    return None


def _full_name(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return f".{node.target}"
    return f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"


def is_logging(node: fx.Node) -> bool:
    return node.target is torch._C._log_api_usage_once


def fake_mode() -> Any:
    """A context in which new tensors have a device and no memory."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
