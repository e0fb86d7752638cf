"""Under `--backward`, a contender is its forward pass and then its backward pass."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from tritonize.problem.gradients import (
    NO_RESULT,
    cotangents_for,
    gradients_of,
    nothing_to_differentiate,
    results_in,
)
from tritonize.problem.load import renamed_state
from tritonize.problem.tensors import tensors_in

Function = Callable[..., Any]


class Training:
    """Building one runs the reference, to learn which gradients go in and which come out."""

    def __init__(self, name: str, reference: Function, args: tuple[Any, ...], seed: int) -> None:
        self._reference, self._args = reference, args
        sources = {n: x for n, x in self._named(reference, args).items() if x.requires_grad}
        with torch.enable_grad():
            result = reference(*args)
        self.cotangents = cotangents_for(result, seed)
        if all(x is None for x in self.cotangents):
            raise nothing_to_differentiate(name, NO_RESULT)
        found = gradients_of(results_in(result), list(sources.values()), self.cotangents)
        # One that is not used may be None on one side, and zeros on the other.
        self._names = [n for n, x in zip(sources, found, strict=True) if x is not None]

    def step(self, function: Function, owner: Function) -> Function:
        """It takes the arguments and then the cotangents. `owner` holds the parameters."""

        def wanted(args: Any) -> list[torch.Tensor]:
            named = self._named(owner, args)
            return [named[name] for name in self._names]

        usual = wanted(self._args)

        def both_passes(*inputs: Any) -> tuple[Any, Any]:
            *args, cotangents = inputs
            sources = usual if all(map(operator.is_, args, self._args)) else wanted(args)
            with torch.enable_grad():
                result = function(*args)
            return result, gradients_of(results_in(result), sources, cotangents)

        return both_passes

    def _named(self, owner: Function, args: Any) -> dict[int | str, torch.Tensor]:
        named: dict[int | str, torch.Tensor] = dict(enumerate(tensors_in(list(args))))
        if isinstance(owner, torch.nn.Module) and isinstance(self._reference, torch.nn.Module):
            renamed = renamed_state(self._reference, owner)
            named.update((renamed.get(name, name), x) for name, x in owner.named_parameters())
        return named
