"""What a lowering is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tritonize.compiler.arrays import Array, Index, Reader
from tritonize.compiler.expr import Expr, cast, const, working
from tritonize.graph.nodes import Origin
from tritonize.graph.sizes import Size

Body = Callable[[Reader, Index], Expr]
Lowering = Callable[..., Body | list[Body]]
"""Takes a Call and then the op's arguments as ATen orders them. Gives a body for each result."""


@dataclass(frozen=True)
class Call:
    """One use of an op: its first result, and where it stands in the user's code."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    origin: Origin | None
    seed: Callable[[], Array]
    """The seed of this op, made when it is first asked for."""

    @property
    def working(self) -> torch.dtype:
        return working(self.dtype)

    def step(
        self, name: str | None, shape: Index, body: Body, dtype: Any = None, op: str = "reduce"
    ) -> Array:
        """An intermediate result, kept in full precision if it has to be stored."""
        return Array(
            tuple(shape), dtype or self.working, body, name=name, origin=self.origin, op=op
        )

    def operand(self, read: Reader, item: Any, index: Index) -> Expr:
        """A tensor, broadcast, or a number, in the result's working type."""
        if isinstance(item, Array):
            return cast(read.broadcast(item, index), self.working)
        return const(item, self.working)
