"""`paged_attention`: its arguments, and its face to torch.compile."""

from typing import Any

import torch

from tritonize.ops.arguments import autocast, require_tensor
from tritonize.ops.attending import DTYPES, INDICES, LARGEST_HEAD
from tritonize.ops.kernels.paged import paged_decode
from tritonize.runtime.tracing import is_plain

_OP = "paged_attention"


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    scale: float | None = None,
) -> torch.Tensor:
    """One new query a sequence, against the first `seq_lens` keys of the pages that it lists.

    `q` is [batch, heads, dim], the caches [pages, page_size, kv_heads, dim], and `block_table`
    [batch, max_pages]. Nothing past a sequence's length is read. It has no gradient.
    """
    if getattr(q, "dtype", None) != getattr(k_cache, "dtype", None):
        (q,) = autocast(q)  # A cache is far too large to cast.
    require_tensor(_OP, "q", q, DTYPES, (3,))
    require_tensor(_OP, "k_cache", k_cache, (q.dtype,), (4,), q)
    require_tensor(_OP, "v_cache", v_cache, (q.dtype,), (4,), q)
    require_tensor(_OP, "block_table", block_table, INDICES, (2,), q)
    require_tensor(_OP, "seq_lens", seq_lens, INDICES, (1,), q)
    (batch, heads, dim), (_, page, kv_heads, cached_dim) = q.shape, k_cache.shape
    if not 1 <= dim <= LARGEST_HEAD:
        raise RuntimeError(f"{_OP}: the head size of q must be 1 to {LARGEST_HEAD}, not {dim}")
    if cached_dim != dim or page < 1:
        raise RuntimeError(f"{_OP}: k_cache must have the head size {dim}, and pages of 1 or more")
    if v_cache.shape != k_cache.shape:
        raise RuntimeError(f"{_OP}: v_cache must have the shape {list(k_cache.shape)} of k_cache")
    if kv_heads < 1 or heads % kv_heads:
        raise RuntimeError(
            f"{_OP}: the {kv_heads} heads of k_cache must divide the {heads} heads of q"
        )
    for name, x in (("block_table", block_table), ("seq_lens", seq_lens)):
        if x.shape[0] != batch:
            raise RuntimeError(f"{_OP}: {name} must have the batch size {batch}, not {x.shape[0]}")
    run = paged_decode if is_plain(q, k_cache, v_cache, block_table, seq_lens) else _traced
    return run(
        q, k_cache, v_cache, block_table, seq_lens, float(dim**-0.5 if scale is None else scale)
    )


_traced = torch.library.custom_op("tritonize::paged_attention", paged_decode, mutates_args=())
_traced.register_fake(lambda q, *rest: q.new_empty(q.shape))


# torch.compile traces the backward pass at once, so the error has to wait inside an operator.
@torch.library.custom_op("tritonize::paged_attention_backward", mutates_args=())
def _refusal(grad: torch.Tensor, shape: list[int]) -> torch.Tensor:
    raise RuntimeError(f"{_OP} has no gradient: it is for decoding")


def _remember(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.shapes = [x.shape for x in inputs[:3]]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
    return *(_refusal(grad, shape) if needed else None for shape, needed in wanted), *[None] * 3


_refusal.register_fake(lambda grad, shape: grad.new_empty(shape))
_traced.register_autograd(_backward, setup_context=_remember)
