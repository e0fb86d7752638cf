"""The memory that one call of a reference takes, found on meta tensors. It runs in a worker."""

import weakref
from collections import Counter
from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.problem.gradients import one_call
from tritonize.problem.load import load_problem
from tritonize.problem.pickling import is_dense
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.suite.admission import Footprint
from tritonize.verify.precision import CONVOLUTIONS, MATMULS


class _Peak(OpMode):
    """By kind of device, the most bytes that were alive in the tensors that ops made."""

    def __init__(self) -> None:
        super().__init__()
        self.most: Counter[str] = Counter()
        self.products = False
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), op_name(op)
        given, made = _storages(operands(args, kwargs)), _storages(operands(result))
        self._alive.update(made - given)
        self.products |= name in MATMULS | CONVOLUTIONS
        now: Counter[str] = Counter()
        # cuDNN works on copies in another layout.
        for storage in [*self._alive, *(given | made if name in CONVOLUTIONS else ())]:
            now[storage.device.type] += storage.nbytes()
        self.most |= now
        return result


def _storages(value: object) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_in(value) if is_dense(tensor)}


def _bytes(value: object) -> int:
    return sum(storage.nbytes() for storage in _storages(value))


def footprint(spec: ProblemSpec) -> Footprint:
    with _Peak() as building:
        problem = load_problem(spec)
        reference = problem.reference("meta")
    with problem.running("meta"), torch.no_grad(), _Peak() as running:
        result = one_call(problem.settings, reference, problem.example)()
    return Footprint(
        inputs=_bytes(problem.example),
        state=_bytes(reference),
        results=_bytes(result),
        made=running.most["meta"],
        products=running.products,
        on_host=building.most["cpu"],
    )
