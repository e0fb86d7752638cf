"""What `--backward` differentiates, and one call of both passes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tritonize.errors import InputError
from tritonize.problem.tensors import map_tensors, tensors_in

T = TypeVar("T")


def flagged(args: T) -> T:
    """The arguments, with `requires_grad` on those that have it, or else on all that can."""
    stated = any(x.requires_grad for x in tensors_in(args))

    def leaf(x: torch.Tensor) -> torch.Tensor:
        able = (x.is_floating_point() or x.is_complex()) and x.layout == torch.strided
        wanted = x.requires_grad if stated else able
        return x.detach().requires_grad_() if wanted and not (x.is_leaf and stated) else x

    return map_tensors(args, leaf)


def sources(function: Callable[..., Any], args: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that get gradients: arguments first, then a module's parameters."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    return [x for x in tensors_in([list(args), parameters]) if x.requires_grad]


def differentiable_results(result: Any) -> list[torch.Tensor]:
    """A tensor that is returned twice is listed twice, as each place has its own gradient."""
    if isinstance(result, torch.Tensor):
        return [result] * result.requires_grad
    parts = result.values() if isinstance(result, dict) else result
    is_nested = isinstance(result, dict | list | tuple)
    return [x for part in parts for x in differentiable_results(part)] if is_nested else []


def nothing_to_differentiate(name: str, why: str) -> InputError:
    return InputError(f"--backward has nothing to differentiate: {name} {why}. Leave it out.")


def both_passes(
    function: Callable[..., Any],
    args: Sequence[Any],
    wanted: Sequence[torch.Tensor],
    cotangents: Sequence[torch.Tensor] | None = None,
) -> tuple[Any, tuple[torch.Tensor | None, ...]]:
    """The result and the gradients of `wanted`. Nothing accumulates in any `.grad`.

    The backward pass runs in this thread, where whatever watches the call can see it, and outside
    autocast, as PyTorch asks. Without `cotangents`, the results' gradients are ones.
    """
    with torch.enable_grad():
        result = function(*args)
    outputs = differentiable_results(result)
    if not outputs:
        raise nothing_to_differentiate("the call", "returns no tensor that has a gradient")
    if cotangents is None:
        cotangents = [torch.ones_like(x) for x in outputs]
    kind = "cuda" if outputs[0].is_cuda else "cpu"
    casting = torch.is_autocast_enabled(kind)
    torch.set_autocast_enabled(kind, False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return result, torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)
    finally:
        torch.set_autocast_enabled(kind, casting)
