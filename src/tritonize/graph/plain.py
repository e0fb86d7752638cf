"""Run an op on plain sizes, where the shape of its result is known without it.

PyTorch still checks the arguments and chooses the layout. But it assumes nothing, and is spared
reasoning about symbols, which takes many seconds for sizes that come out of a convolution.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tritonize.compat.fake import SYMBOLIC, Op
from tritonize.graph.nodes import map_leaves
from tritonize.graph.symbols import Symbols


@contextlib.contextmanager
def trusting_examples() -> Iterator[None]:
    """A condition that will leave no guard has the value that the example gives it.

    PyTorch would first try to prove it, only to learn whether it needs a guard.
    """
    original = ShapeEnv.evaluate_sym_node

    def evaluate(env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node.hint, bool) and (env._suppress_guards_tls() or _excludes_one(node)):
            return node.hint
        return original(env, node, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluate):
        yield


def _excludes_one(node: Any) -> bool:
    """Whether it says that a compound size is not 0 or 1, a guard that `Symbols` would drop."""
    condition = node._expr
    if not isinstance(condition, sympy.Ne if node.hint else sympy.Eq):
        return False
    return condition.rhs in (0, 1) and bool(condition.lhs.is_integer and condition.lhs.args)


def with_shape(symbols: Symbols, op: Op, args: dict[str, Any], shape: Sequence[Any]) -> Any:
    """What the op returns, each tensor having `shape`. It may have no keyword-only argument."""

    def plain(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            sizes, strides = map_leaves([item.shape, item.stride()], plain)
            return symbols.world.tensor(sizes, strides, item.dtype, item.device)
        return symbols.traced(symbols.of(item)) if isinstance(item, SYMBOLIC) else item

    def result(example: torch.Tensor) -> torch.Tensor:
        strides, stride = [1] * len(shape), 1
        for dim in reversed(example.dim_order()):
            strides[dim], stride = stride, stride * shape[dim]
        return symbols.world.tensor(shape, strides, example.dtype, example.device)

    return map_leaves(op(*map_leaves(args, plain).values()), result)
