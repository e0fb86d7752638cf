"""`attention`: its arguments, its masks, its gradients, and its face to torch.compile."""

import math
import numbers
from typing import Any

import torch

from tritonize.ops.arguments import autocast, require_tensor
from tritonize.ops.kernels.attention import attention_gradients, attention_results, attention_run
from tritonize.runtime.tracing import is_plain
from tritonize.targets import LARGEST_HEAD

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
_FAR = 1 << 30
_WHOLE = (int, numbers.Integral, torch.SymInt)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    bottom_right: bool = False,
    key_starts: torch.Tensor | None = None,
    key_ends: torch.Tensor | None = None,
    query_offsets: torch.Tensor | None = None,
    key_offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `scaled_dot_product_attention`, in memory that is linear in the length.

    Query i stands at key i; or with `bottom_right`, the last query at the last key. It sees the
    keys less than `window` from there, and with `is_causal` none after. One that sees none gives
    zeros. A padded batch gives each sequence's real keys by `key_starts` and `key_ends`. Sequences
    packed end to end are cut at `query_offsets` and `key_offsets`, which begin with 0.
    """
    q, k, v = autocast(q, k, v)
    shape, (q, k, v) = _in_four_dimensions(q, k, v, enable_gqa)
    if window is not None and not (isinstance(window, _WHOLE) and window >= 1):
        raise RuntimeError(f"attention: window must be a whole number from 1, not {window!r}")
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # The kernel scales after it has taken the maximum.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    reach = _FAR if window is None else min(torch.sym_int(window), _FAR)
    low, high, spans = 1 - reach, 1 if is_causal else reach, None
    if query_offsets is not None or key_offsets is not None:
        if key_starts is not None or key_ends is not None:
            raise RuntimeError("attention: give key_starts and key_ends, or offsets, but not both")
        spans = _spans(_packed(q, k, query_offsets, key_offsets, bottom_right), low, high)
        spans = spans.expand(q.shape[0], -1, -1).contiguous()
    elif key_starts is not None or key_ends is not None:
        spans = _spans(_padded(q, k, key_starts, key_ends, bottom_right), low, high)
    elif bottom_right:
        low, high = low + k.shape[2] - q.shape[2], high + k.shape[2] - q.shape[2]
    run = attention_run if is_plain(q, k, v) else _traced
    return run(q, k, v, spans, low, high, scale)[0].reshape(shape)


def _in_four_dimensions(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, enable_gqa: bool
) -> tuple[list[int], list[torch.Tensor]]:
    """The result's shape, and the three as [batch, heads, length, size]."""
    require_tensor("attention", "q", q, DTYPES)
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_tensor("attention", name, x, (q.dtype,), beside=q)
        if x.ndim < 2:
            raise RuntimeError(f"attention: {name} must have at least 2 dimensions, not {x.ndim}")
        if not 1 <= x.shape[-1] <= LARGEST_HEAD:
            raise RuntimeError(
                f"attention: the head size of {name} must be 1 to {LARGEST_HEAD}, not {x.shape[-1]}"
            )
    if k.shape[-1] != q.shape[-1]:
        raise RuntimeError(f"attention: k must have the head size {q.shape[-1]}, not {k.shape[-1]}")
    if v.shape[-2] != k.shape[-2]:
        raise RuntimeError(f"attention: v must have the length {k.shape[-2]}, not {v.shape[-2]}")
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (
        x[(None,) * (max(rank, 4) - x.ndim)] if x.ndim < max(rank, 4) else x for x in (q, k, v)
    )
    heads = q.shape[-3] if q.shape[-3] != 1 else max(k.shape[-3], v.shape[-3])
    for name, x in (("k", k), ("v", v)):
        own = x.shape[-3]
        if own != heads and own != 1 and not (enable_gqa and own and heads % own == 0):
            rule = "divide" if enable_gqa else "be, without enable_gqa, 1 or"
            raise RuntimeError(f"attention: the {own} heads of {name} must {rule} the {heads} of q")
    if k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    batch = q.shape[:-3]
    if q.ndim > 4 or q.shape[-3] != heads or not batch == k.shape[:-3] == v.shape[:-3]:
        try:
            batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except RuntimeError as error:
            raise RuntimeError(f"attention: the batches of q, k and v differ: {error}") from None
        q = q.expand(*batch, heads, -1, -1)
        q, k, v = (
            x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v)
        )
    return [*batch, heads, q.shape[2], v.shape[3]][-rank:], [q, k, v]


def _padded(
    q: torch.Tensor, k: torch.Tensor, starts: Any, ends: Any, bottom_right: bool
) -> tuple[torch.Tensor, ...]:
    """Where each query stands, and its sequence's first and end key."""
    bounds = []
    for name, given, default in (("key_starts", starts, 0), ("key_ends", ends, k.shape[2])):
        if given is None:
            given = torch.full((q.shape[0],), default, device=q.device)
        require_tensor("attention", name, given, INDICES, (1,), q)
        if given.shape[0] != q.shape[0]:
            raise RuntimeError(
                f"attention: {name} must have {q.shape[0]} items, one for each sequence of a q "
                "that is [batch, heads, length, size]"
            )
        bounds.append(given.long().clamp(0, k.shape[2])[:, None])
    place = torch.arange(q.shape[2], device=q.device)
    return place + bounds[1] - q.shape[2] if bottom_right else place, *bounds


def _packed(
    q: torch.Tensor, k: torch.Tensor, for_queries: Any, for_keys: Any, bottom_right: bool
) -> tuple[torch.Tensor, ...]:
    """As `_padded`. Offsets that are given for one side alone serve both."""
    for_queries, for_keys = (
        a if a is not None else b for a, b in ((for_queries, for_keys), (for_keys, for_queries))
    )
    require_tensor("attention", "query_offsets", for_queries, INDICES, (1,), q)
    require_tensor("attention", "key_offsets", for_keys, INDICES, (1,), q)
    if for_queries.shape != for_keys.shape or not for_queries.shape[0]:
        raise RuntimeError("attention: query_offsets and key_offsets must be equally long, from 0")
    row, for_keys = torch.arange(q.shape[2], device=q.device), for_keys.long().clamp(0, k.shape[2])
    after = torch.searchsorted(for_queries.long().contiguous(), row, right=True)
    own, after = (after - 1).clamp(min=0), after.clamp(max=for_keys.shape[0] - 1)
    corner = after if bottom_right else own
    return (row - for_queries[corner] + for_keys[corner])[None], for_keys[own], for_keys[after]


def _spans(bounds: tuple[torch.Tensor, ...], low: int, high: int) -> torch.Tensor:
    place, first, end = bounds
    return (_run_spans if is_plain(*bounds) else _traced_spans)(place, first, end, low, high)


def _run_spans(
    place: torch.Tensor, first: torch.Tensor, end: torch.Tensor, low: int, high: int
) -> torch.Tensor:
    end = torch.maximum(first, end)
    return torch.stack([(place + step).clamp(first, end) for step in (low, high)], 1).int()


# An operator of its own, since Inductor 2.11 fails on these clamps when it writes GPU code.
_traced_spans = torch.library.custom_op("tritonize::attention_spans", _run_spans, mutates_args=())
_traced_spans.register_fake(_run_spans)
_traced = torch.library.custom_op("tritonize::attention", attention_run, mutates_args=())
_traced_gradients = torch.library.custom_op(
    "tritonize::attention_backward", attention_gradients, mutates_args=()
)
_traced.register_fake(lambda q, k, v, *mask: attention_results(q, v))
_traced_gradients.register_fake(
    lambda grad, q, k, v, *rest: tuple(map(torch.empty_like, (q, k, v)))
)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.numbers = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: torch.Tensor, _: object) -> tuple:
    if grad is None:
        return (None,) * 7
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and strict and ctx.needs_input_grad[0]:
        raise RuntimeError("attention: the backward pass sums q's gradient in no fixed order")
    return *_traced_gradients(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None, None


_traced.register_autograd(_backward, setup_context=_remember)
