"""Record the backward pass after the forward one, by letting autograd run on the fake tensors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tritonize.compat.torch_tensors import base_of
from tritonize.graph.memory import Root, Slot
from tritonize.graph.nodes import Backward, Output, Value, leaves
from tritonize.graph.recorder import Recorder
from tritonize.graph.refusals import RefusalError
from tritonize.graph.results import outputs_of


def differentiate(
    recorder: Recorder, inputs: Mapping[Value, torch.Tensor], returned: Any, outputs: Any
) -> Backward:
    """`returned` is the reference's result, and `outputs` the same as Outputs."""
    wanted = {value: tensor for value, tensor in inputs.items() if tensor.requires_grad}
    if any(tensor.grad_fn is not None for tensor in inputs.values()):
        raise RefusalError(
            "this writes to an argument in a way that has a gradient",
            "With --backward, return a new tensor.",
        )
    # The caller takes views of what the file returns, and autograd differentiates those itself.
    bases: dict[Value, torch.Tensor] = {}
    for tensor, output in zip(leaves(returned), leaves(outputs), strict=True):
        if isinstance(output, Output):
            output.differentiable = tensor.requires_grad
            if tensor.requires_grad and output.base not in inputs:
                bases[output.base] = base_of(tensor) if output.views else tensor

    start, cotangents = len(recorder.nodes), [_like(x, recorder) for x in bases.values()]
    gradients: Sequence[torch.Tensor | None] = [None] * len(wanted)
    if bases and wanted:
        device = cotangents[0].device.type
        _name_gradients(recorder)
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(device, enabled=False),
        ):
            gradients = torch.autograd.grad(
                [*bases.values()], [*wanted.values()], cotangents, allow_unused=True
            )
    if any(node.is_random and "backward" not in node.name for node in recorder.nodes[start:]):
        raise RefusalError(
            "this draws random numbers in its backward pass, as dropout inside checkpoint does",
            "Leave checkpoint out: a generated file chooses what to compute again.",
        )
    return Backward(
        start,
        {base: recorder.slot(x).root.value for base, x in zip(bases, cotangents, strict=True)},
        dict(zip(wanted, outputs_of(list(gradients), recorder), strict=True)),
    )


def _name_gradients(recorder: Recorder) -> None:
    """The gradient of the user's `hidden` will be `grad_hidden`."""

    def name(gradient: torch.Tensor | None, wish: str) -> None:
        if gradient is not None:
            value = recorder.memory.read(recorder.slot(gradient))
            value.name = value.name or wish

    for tensor in recorder.tensors():
        slot = recorder.slot(tensor)
        if not slot.views and slot.root.value.name and tensor.grad_fn is not None:
            tensor.register_hook(functools.partial(name, wish=f"grad_{slot.root.value.name}"))


def _like(tensor: torch.Tensor, recorder: Recorder) -> torch.Tensor:
    """A new input: the gradient of a result, expected in that result's layout."""
    value = recorder.describe(tensor)
    gradient = recorder.world.dense(tensor.shape, value.order, tensor.dtype, tensor.device)
    value.origin = None
    recorder.bind(gradient, Slot(Root(value, tracked=False, initial=value)))
    return gradient
