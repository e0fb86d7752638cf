"""Would an answer that computes nothing have passed? Then passing shows nothing."""

from collections.abc import Callable

import torch

from tritonize.verify import calls
from tritonize.verify.oracle import Oracle

Values = dict[str, torch.Tensor]


class TrivialAnswers:
    """Answers that drop out as soon as one trial would reject them."""

    def __init__(self) -> None:
        self._first: Values | None = None
        self._trials = 0
        self._left: dict[str, Callable[[Oracle], Values | None]] = {
            "zeros": self._zeros,
            "a constant": self._constant,
            "its input unchanged": self._input,
            "its first result every time": self._stale,
        }

    @property
    def survivor(self) -> str | None:
        return next(iter(self._left), None) if self._trials > 1 else None

    @property
    def all_failed(self) -> bool:
        return not self._left

    def try_on(self, oracle: Oracle, passes: Callable[[Values], bool]) -> None:
        if self._first is None:
            self._first = oracle.native.values
        self._trials += 1
        for name, answer in list(self._left.items()):
            values = answer(oracle)
            if values is None or not passes(values):
                del self._left[name]

    def _zeros(self, oracle: Oracle) -> Values:
        return {name: torch.zeros_like(x) for name, x in oracle.native.values.items()}

    def _constant(self, oracle: Oracle) -> Values | None:
        assert self._first is not None
        if not all(
            name in self._first and self._first[name].numel() for name in oracle.native.values
        ):
            return None
        return {
            name: self._first[name].reshape(-1)[0].to(x.device).expand(x.shape)
            for name, x in oracle.native.values.items()
        }

    def _input(self, oracle: Oracle) -> Values | None:
        """Not for a copy: there, returning the input is caught as aliasing."""
        inputs = {
            n: calls.dense(x)
            for n, x in oracle.fresh().inputs().items()
            if x.layout == torch.strided
        }
        answer = {}
        for name, native in oracle.native.values.items():
            alike = [
                x for x in inputs.values() if (x.shape, x.dtype) == (native.shape, native.dtype)
            ]
            if not alike:
                return None
            answer[name] = inputs.get(name, alike[0])
        copy = all(
            torch.equal(calls.bits(x), calls.bits(oracle.native.values[n]))
            for n, x in answer.items()
        )
        return None if copy and self._trials == 1 else answer

    def _stale(self, oracle: Oracle) -> Values | None:
        assert self._first is not None
        shapes = [{n: x.shape for n, x in v.items()} for v in (self._first, oracle.native.values)]
        # A function of nothing but sizes is rightly the same each time.
        return self._first if shapes[0] == shapes[1] and oracle.problem.example else None
