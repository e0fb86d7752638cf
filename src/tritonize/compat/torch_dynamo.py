"""What Dynamo leaves on the nodes of its graphs."""

import re
from typing import Any

import torch
from torch import fx
from torch._subclasses import fake_tensor

_FRAME = re.compile(r'File "(.*)", line (\d+)')
# Between these calls tensors are wrapped, or belong to another stream.
_TRANSFORMS = re.compile(r"functorch|forward_ad|dual_level|_dual\b|streams?\b|sparse")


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


def is_ordinary(example: torch.Tensor) -> bool:
    is_dense = example.layout == torch.strided and not (example.is_nested or example.is_quantized)
    return is_dense and type(example) in (fake_tensor.FakeTensor, torch.Tensor, torch.nn.Parameter)


def depends_on_data(node: fx.Node) -> bool:
    """Whether it gives a size or a number that only the values in a tensor decide."""
    return bool(node.meta.get("unbacked_bindings"))


def is_foreign(target: Any) -> bool:
    """A higher-order or a custom op, which may do anything."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith("aten.")
    return isinstance(target, torch._ops.HigherOrderOperator | torch.library.CustomOpDef)


def is_transform(node: fx.Node) -> bool:
    name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"
    is_call = node.op == "call_function" and not is_foreign(node.target)
    return is_call and bool(_TRANSFORMS.search(name))


def is_logging(node: fx.Node) -> bool:
    return node.target is torch._C._log_api_usage_once


def fake_mode() -> Any:
    """A context in which new tensors have a device and no memory."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
