"""Find kernels that are only for show: PyTorch does the work at the real size, or before a copy."""

from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.compat.triton_jit import intercepted
from tritonize.problem.load import Problem
from tritonize.problem.tensors import tensors_in
from tritonize.verify import calls
from tritonize.verify.ahead import launches_of
from tritonize.verify.candidates import Loaded
from tritonize.verify.trial import Candidate, Recipe


class _Results(OpMode):
    """Keeps what one ATen op returns."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.kept: list[torch.Tensor] = []

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op_name(op) == self.name:
            self.kept += [tensor.clone() for tensor in operands(result)]
        return result


def falls_back(candidate: Candidate, problem: Problem, real: Recipe, small: Recipe) -> bool:
    """Whether the candidate launches kernels at a small size, and none at the real one."""

    def launches(recipe: Recipe) -> bool:
        # A new copy, which has kept no compiled kernel to launch unseen.
        return bool(launches_of(Loaded(candidate, problem), recipe, "meta")[0])

    return not launches(real) and launches(small)


def only_copies(
    candidate: Candidate, problem: Problem, recipe: Recipe, device: str, op: str
) -> bool:
    """Whether PyTorch's `op` gives the candidate's whole result, with no kernel run before it."""
    first, second = (
        Loaded(candidate, problem).instead_of(calls.build(problem, recipe, device), recipe, device)
        for _ in range(2)
    )
    with problem.running(device):
        results = tensors_in(first.function(*first.args))
        with intercepted(lambda *_: None, run=False), _Results(op) as made:
            second.function(*second.args)
    return bool(results) and all(
        any(torch.equal(calls.bits(x).flatten(), calls.bits(y).flatten()) for y in made.kept)
        for x in results
    )
