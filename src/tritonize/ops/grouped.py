"""`grouped_mm`: its arguments, its gradients, and its face to torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch

from tritonize.ops.arguments import require_tensor
from tritonize.ops.kernels.grouped_mm import grouped_lists, grouped_ragged
from tritonize.runtime.tracing import is_plain

_DTYPES = (torch.float16, torch.bfloat16)
Matrices = Sequence[torch.Tensor]


def grouped_mm(
    a: Matrices | torch.Tensor, b: Matrices | torch.Tensor, offs: torch.Tensor | None = None
) -> Any:
    """Many products of float16 or bfloat16 matrices in one launch, which never waits for the GPU.

    Given two lists, it returns the list of their products. Given `a` of [tokens, k], `b` of
    [groups, k, n] and each group's end offset, it returns [tokens, n]: each row times its group's
    matrix, and zeros after the last group. With `b` of [tokens, n], the offsets cut the columns of
    `a` and the rows of `b`, and the result is [groups, m, n].
    """
    if isinstance(a, torch.Tensor):
        _require_ragged(a, b, offs)
        return _ragged(a, b, offs)
    for name, matrices in (("a", a), ("b", b)):
        if not isinstance(matrices, list | tuple):
            kind = type(matrices).__name__
            raise TypeError(
                f"grouped_mm: a and b must be two lists or two tensors; {name} is {kind}"
            )
    if torch.jit.is_tracing():  # It would keep the example's addresses.
        raise RuntimeError("grouped_mm: torch.jit.trace cannot record it. Use torch.compile")
    if offs is not None:
        raise RuntimeError("grouped_mm: offs must be None where a and b are lists")
    if len(a) != len(b):
        raise RuntimeError(f"grouped_mm: b must have the {len(a)} matrices of a, not {len(b)}")
    for k, (x, y) in enumerate(zip(a, b, strict=True)):
        require_tensor("grouped_mm", f"a[{k}]", x, (a[0].dtype,) if k else _DTYPES, (2,), a[0])
        require_tensor("grouped_mm", f"b[{k}]", y, (x.dtype,), (2,), x)
        _require_depth(f"a[{k}]", x, f"b[{k}]", y)
    return _lists(list(a), list(b)) if len(a) else []


def _require_ragged(a: torch.Tensor, b: Any, offs: Any) -> None:
    require_tensor("grouped_mm", "a", a, _DTYPES, (2,))
    require_tensor("grouped_mm", "b", b, (a.dtype,), (3, 2), a)
    if offs is None:
        raise RuntimeError("grouped_mm: offs must hold each group's end, where a is a tensor")
    require_tensor("grouped_mm", "offs", offs, (torch.int32, torch.int64), (1,), a)
    if b.ndim == 3 and offs.shape[0] != b.shape[0]:
        raise RuntimeError(
            f"grouped_mm: offs must have an end for each of the {b.shape[0]} matrices of b, "
            f"not {offs.shape[0]}"
        )
    _require_depth("a", a, "b", b)


def _require_depth(left: str, x: torch.Tensor, right: str, y: torch.Tensor) -> None:
    if x.shape[-1] != y.shape[-2]:
        raise RuntimeError(
            f"grouped_mm: {left} and {right} cannot be multiplied: their shapes are "
            f"{list(x.shape)} and {list(y.shape)}"
        )


def _lists(a: list[torch.Tensor], b: list[torch.Tensor]) -> list[torch.Tensor]:
    return grouped_lists(a, b) if is_plain(*a, *b) else _traced_lists(a, b)


def _ragged(*args: Any) -> torch.Tensor:
    return grouped_ragged(*args) if is_plain(*args) else _traced_ragged(*args)


_traced_lists = torch.library.custom_op("tritonize::grouped_lists", grouped_lists, mutates_args=())
_traced_ragged = torch.library.custom_op("tritonize::grouped_mm", grouped_ragged, mutates_args=())


@_traced_lists.register_fake
def _(a: Matrices, b: Matrices) -> list[torch.Tensor]:
    return [x.new_empty(x.shape[0], y.shape[1]) for x, y in zip(a, b, strict=True)]


@_traced_ragged.register_fake
def _(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return a.new_empty([offs.shape[0]] * (b.ndim == 2) + [a.shape[0], b.shape[-1]])


def _remember_lists(ctx: Any, inputs: tuple, output: object) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])
    ctx.set_materialize_grads(False)  # An optimizer skips a group without a gradient.


def _lists_backward(ctx: Any, grads: list[Any]) -> tuple:
    a, b = ctx.saved_tensors[: len(grads)], ctx.saved_tensors[len(grads) :]
    # A sum's has strides of 0, which load slowly.
    grads = [None if grad is None else grad.contiguous() for grad in grads]

    def products(left: Matrices, right: Matrices, needed: list[bool]) -> list[torch.Tensor | None]:
        chosen = [k for k, need in enumerate(needed) if need and grads[k] is not None]
        found = _lists([left[k] for k in chosen], [right[k] for k in chosen]) if chosen else []
        return list(map(dict(zip(chosen, found, strict=True)).get, range(len(needed))))

    return (
        products(grads, [y.T for y in b], ctx.needs_input_grad[0]),
        products([x.T for x in a], grads, ctx.needs_input_grad[1]),
    )


def _remember_ragged(ctx: Any, inputs: tuple, output: object) -> None:
    ctx.save_for_backward(*inputs)


def _ragged_backward(ctx: Any, grad: torch.Tensor) -> tuple:
    (a, b, offs), grad = ctx.saved_tensors, grad.contiguous()
    for_a = None
    if ctx.needs_input_grad[0]:
        for_a = _ragged(grad, b.mT, offs) if b.ndim == 3 else _ragged(b, grad.mT, offs).T
    return for_a, _ragged(a.T, grad, offs) if ctx.needs_input_grad[1] else None, None


_traced_lists.register_autograd(_lists_backward, setup_context=_remember_lists)
_traced_ragged.register_autograd(_ragged_backward, setup_context=_remember_ragged)
