"""The traced path for more tensors than an operator may have arguments, which is 64."""

from collections.abc import Callable
from typing import Any

import torch

from tritonize.runtime.tracing import NO_BACKWARD, ForwardOnly, is_traced


def traceable_list(
    run: Callable, name: str, int_count: int = 0, written: tuple = (), detached: tuple = ()
) -> Callable:
    """`run` as an operator. It takes any number of tensors, then `int_count` ints, then floats.

    It updates copies of the `written` tensors, and returns them last.
    """

    def functional(*args: Any, **options: Any) -> list[torch.Tensor]:
        args = tuple(x.resolve_neg() if torch.is_tensor(x) else x for x in args)
        args = tuple(x.clone() if k in written else x for k, x in enumerate(args))
        return [*run(*args, **options), *(args[k] for k in written)]

    def unpacked(tensors: list, ints: list, floats: list, **options: Any) -> list[torch.Tensor]:
        return functional(*tensors, *ints, *floats, **options)

    def refuse(*args: Any) -> torch.Tensor:
        raise RuntimeError(NO_BACKWARD)

    def remember(ctx: Any, inputs: tuple, output: list[torch.Tensor]) -> None:
        ctx.wanted = [x.requires_grad and (x.shape, x.dtype) for x in inputs[0]]
        ctx.others = [None if numbers else [] for numbers in inputs[1:]]
        ctx.mark_non_differentiable(*[output[k] for k in detached])

    def backward(ctx: Any, grads: list[torch.Tensor]) -> tuple:
        return [refusal(grads, *wanted) if wanted else None for wanted in ctx.wanted], *ctx.others

    while hasattr(torch.ops.tritonize, name):  # this file may be imported twice
        name += "_again"
    define = torch.library.custom_op
    schema = "(Tensor[] tensors, SymInt[] ints, Scalar[] floats) -> Tensor[]"
    op = define(f"tritonize::{name}", unpacked, mutates_args=(), schema=schema)
    op.register_fake(lambda *args: unpacked(*args, launch=lambda *_: None))
    op.register_autograd(backward, setup_context=remember)
    # torch.compile traces the backward pass at once, so the error has to wait inside an operator.
    schema = "(Tensor[] grads, SymInt[] shape, ScalarType dtype) -> Tensor"
    refusal = define(f"tritonize::{name}_backward", refuse, mutates_args=(), schema=schema)
    refusal.register_fake(lambda grads, shape, dtype: grads[0].new_empty(shape, dtype=dtype))

    def call(*args: Any) -> Any:
        if is_traced(args):
            tensors = [x for x in args if torch.is_tensor(x)]
            numbers = args[len(tensors) :]
            results = op(tensors, [*numbers[:int_count]], [*numbers[int_count:]])
        else:
            results = ForwardOnly.apply(functional, detached, *args)
        count = len(results) - len(written)
        for position, k in enumerate(written, count):
            with torch.set_grad_enabled(torch.is_grad_enabled() and position not in detached):
                args[k].copy_(results[position])
        return results[:count]

    return call
