"""What a rule can do besides calling PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tritonize.problem.tensors import HALVES

if TYPE_CHECKING:
    from tritonize.graph.recorder import Recorder

Rule = Callable[..., Any]
"""Takes Steps, and then the op's arguments as ATen orders them."""

FLOATS = (*HALVES, torch.float32, torch.float64)


@dataclass(frozen=True)
class Steps:
    recorder: "Recorder"
    op: str

    def call(
        self, name: str, args: dict[str, Any], shape: Sequence[Any], like: Tensor, dtype: Any = None
    ) -> Tensor:
        """Record an op of the compiler's own. Its result is laid out as `like` is."""
        order = self.recorder.describe(like).order if like.ndim == len(shape) else range(len(shape))
        result = self.recorder.world.dense(shape, order, dtype or like.dtype, like.device)
        self.recorder.record(name, args, [result], None).detail = self.op
        return result

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Unlike the user's own casts, it rounds only if the result is stored."""
        return x if x.dtype == dtype else self.call("retype", {"self": x}, x.shape, x, dtype)

    def wide(self, x: Tensor) -> Tensor:
        return self.cast(x, torch.float32) if x.dtype in HALVES else x

    def like(self, x: Tensor, model: Tensor) -> Tensor:
        """`x` in the type and the layout of `model`."""
        return self.call("retype", {"self": x}, x.shape, model)

    def contiguous(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        result = self.recorder.world.dense(x.shape, range(x.ndim), dtype, x.device)
        self.recorder.record("retype", {"self": x}, [result], None).detail = self.op
        return result

    def named(self, x: Tensor, name: str) -> Tensor:
        value = self.recorder.memory.read(self.recorder.slot(x))
        value.name = value.name or name
        return x

    def require_equal(self, sizes: Sequence[Any], others: Sequence[Any]) -> None:
        symbols = self.recorder.symbols
        for size, other in zip(sizes, others, strict=True):
            symbols.require_equal(symbols.of(size), symbols.of(other))

    def example(self, size: Any) -> Any:
        return self.recorder.symbols.traced(self.recorder.symbols.of(size))

    def along(self, vector: Tensor, dim: int, rank: int) -> Tensor:
        """A vector that broadcasts along one dimension."""
        for _ in range(rank - 1 - dim % rank):
            vector = vector.unsqueeze(-1)
        return vector

    def places(self, x: Tensor, dim: int) -> Tensor:
        """Each element's index along `dim`."""
        return self.along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim)
