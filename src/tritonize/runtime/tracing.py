"""The path that a call takes under autograd, torch.compile and other tracers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

NO_BACKWARD = "These kernels have no backward pass: tritonize wrote them without --backward."
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(*tensors: torch.Tensor) -> bool:
    """Whether neither a tracer nor autograd needs to see this call."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return False
    for x in tensors:
        if (
            type(x) not in PLAIN_TYPES
            or (x.requires_grad and torch.is_grad_enabled())
            or x.is_neg()
        ):
            return False
    return not torch._C._len_torch_dispatch_stack() or not is_traced(tensors)


def is_traced(args: tuple) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None
        or any(torch.is_tensor(x) and type(x) not in PLAIN_TYPES for x in args)
    )


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable, detached: tuple, *args: Any) -> tuple:
        results = run(*args)
        ctx.mark_non_differentiable(*[results[k] for k in detached])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise RuntimeError(NO_BACKWARD)


def check_backward(ctx: Any, frozen: dict[int, str] | None = None) -> None:
    """A gradient that the kernels do not compute must not pass for zero."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "These kernels have no second derivative, so create_graph must be False."
        )
    for position, name in (frozen or {}).items():
        if ctx.needs_input_grad[position]:
            raise RuntimeError(
                f"{name} gets no gradient: it required none when this was generated."
            )


def in_memory(grad: torch.Tensor) -> torch.Tensor:
    """Autograd may pass a gradient that is only marked as negated, or as zero."""
    if not is_dynamo_compiling() and grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg()


def traceable(
    run: Callable, name: str, schema: str, written: tuple = (), detached: tuple = ()
) -> Callable:
    """`run` as an operator. It updates copies of the `written` arguments, and returns them last."""

    def functional(*args: Any, **options: Any) -> list[torch.Tensor]:
        args = tuple(x.resolve_neg() if torch.is_tensor(x) else x for x in args)
        args = tuple(x.clone() if k in written else x for k, x in enumerate(args))
        return [*run(*args, **options), *(args[k] for k in written)]

    def refuse(*args: Any) -> torch.Tensor:
        raise RuntimeError(NO_BACKWARD)

    def remember(ctx: Any, inputs: tuple, output: list[torch.Tensor]) -> None:
        ctx.wanted = [torch.is_tensor(x) and x.requires_grad and (x.shape, x.dtype) for x in inputs]
        ctx.mark_non_differentiable(*[output[k] for k in detached])

    def backward(ctx: Any, grads: list[torch.Tensor]) -> tuple:
        return tuple(refusal(grads, *wanted) if wanted else None for wanted in ctx.wanted)

    while hasattr(torch.ops.tritonize, name):  # this file may be imported twice
        name += "_again"
    define = torch.library.custom_op
    op = define(f"tritonize::{name}", functional, mutates_args=(), schema=schema)
    op.register_fake(lambda *args: functional(*args, launch=lambda *_: None))
    op.register_autograd(backward, setup_context=remember)
    # torch.compile traces the backward pass at once, so the error has to wait inside an operator.
    schema = "(Tensor[] grads, SymInt[] shape, ScalarType dtype) -> Tensor"
    refusal = define(f"tritonize::{name}_backward", refuse, mutates_args=(), schema=schema)
    refusal.register_fake(lambda grads, shape, dtype: grads[0].new_empty(shape, dtype=dtype))

    def call(*args: Any) -> Any:
        results = op(*args) if is_traced(args) else ForwardOnly.apply(functional, detached, *args)
        count = len(results) - len(written)
        for position, k in enumerate(written, count):
            with torch.set_grad_enabled(torch.is_grad_enabled() and position not in detached):
                args[k].copy_(results[position])
        return results[:count]

    return call
