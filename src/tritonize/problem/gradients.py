"""What `--backward` differentiates, and one call of both passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd.graph import get_gradient_edge

from tritonize.errors import InputError
from tritonize.problem.spec import Settings
from tritonize.problem.tensors import map_tensors, tensors_in

T = TypeVar("T")
Gradients = Sequence[torch.Tensor | None]

NO_RESULT = "returns nothing that depends on an input or parameter with a gradient"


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


def nothing_to_differentiate(name: str, why: str) -> InputError:
    return InputError(f"--backward has nothing to differentiate: {name} {why}. Leave it out.")


def results_in(result: Any) -> list[torch.Tensor]:
    """One that is returned twice is listed twice. The order of a dict is no part of a result."""
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result, key=str)]
    if isinstance(result, list | tuple):
        return [x for part in result for x in results_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def cotangents_for(result: Any, seed: int = 0) -> list[torch.Tensor | None]:
    """A random gradient for each result that takes one. No global generator moves."""

    def drawn(place: int, x: torch.Tensor) -> torch.Tensor:
        values = torch.empty_like(x)
        if values.is_meta:
            return values
        return values.normal_(generator=torch.Generator(x.device).manual_seed(seed + 7919 + place))

    return [drawn(k, x) if x.requires_grad else None for k, x in enumerate(results_in(result))]


def gradients_of(
    outputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], cotangents: Gradients
) -> Gradients:
    """The backward pass. Nothing accumulates in any `.grad`.

    It runs outside autocast, as PyTorch asks, and in this thread, where watchers can see it.
    """
    pairs = zip(outputs, cotangents, strict=True)
    taken = [(x, given) for x, given in pairs if given is not None and x.requires_grad]
    if not taken:
        raise RuntimeError("There is no backward pass: no result requires a gradient.")
    ends: list[Any] = [x for x, _ in taken]
    starts: list[Any] = list(wanted)
    if torch.overrides.has_torch_function(ends):
        # Given tensors, autograd would leave the function modes before it began.
        ends, starts = ([*map(get_gradient_edge, each)] for each in (ends, starts))
    casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    for kind in casting:
        torch.set_autocast_enabled(kind, False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(ends, starts, [x for _, x in taken], allow_unused=True)
    finally:
        for kind in casting:
            torch.set_autocast_enabled(kind, True)


def one_call(
    settings: Settings, function: Callable[..., Any], args: Sequence[Any]
) -> Callable[[], Any]:
    """What the problem calls a call. With `backward` it gives the result and the gradients."""
    if not settings.backward:
        return functools.partial(function, *args)
    wanted, cotangents = sources(function, args), list[torch.Tensor | None]()

    def both_passes() -> tuple[Any, Gradients]:
        with torch.enable_grad():
            result = function(*args)
        if not cotangents:  # Only the first call pays for them.
            cotangents.extend(cotangents_for(result))
        return result, gradients_of(results_in(result), wanted, cotangents)

    return both_passes
