"""Launch the attention kernels. Tensors are [batch, heads, length, size], with any strides."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonize.ops.kernels.attention_device import (
    attention_backward,
    attention_forward,
    attention_prepare,
)
from tritonize.ops.tuned import load_tuned
from tritonize.runtime.launcher import TUNED, gpu_names

# For the forward and the backward kernel, by the bytes in a head's row up to which each serves:
# (queries, keys, warps, stages). Only sm_90's up to 256 were measured; the others fit.
ATTENTION_CONFIGS = {
    "sm_90": {
        128: ((64, 128, 4, 3), (64, 64, 4, 3)),
        256: ((128, 64, 4, 2), (64, 128, 8, 3)),
        512: ((64, 64, 4, 2), (32, 64, 8, 2)),
        1024: ((32, 16, 4, 2), (16, 16, 8, 1)),
    },
    "sm_80": {
        128: ((128, 64, 4, 3), (64, 64, 4, 2)),
        256: ((128, 64, 8, 3), (32, 64, 4, 2)),
        512: ((64, 32, 4, 2), (32, 32, 8, 1)),
        1024: ((32, 16, 4, 2), (16, 16, 8, 1)),
    },
    "any": {
        128: ((128, 64, 4, 2), (32, 64, 4, 2)),
        256: ((64, 32, 4, 2), (32, 64, 4, 1)),
        512: ((32, 16, 4, 2), (16, 32, 4, 1)),
        1024: ((16, 16, 4, 1), (16, 16, 8, 1)),
    },
}
# Its own matrix instruction needs 64 rows.
ATTENTION_CONFIGS["sm_100"] = ATTENTION_CONFIGS["sm_80"] | {256: ((128, 64, 8, 3), (64, 64, 4, 2))}

ATTENTION_HOPPER = {"wanted": True}
# What another Triton's Gluon may raise. A compiler pass that fails gives a RuntimeError.
ATTENTION_GLUON_ERRORS = (
    *(ImportError, AttributeError, TypeError, ValueError, AssertionError, RuntimeError),
    triton.errors.TritonError,
)


@functools.cache
def attention_gpu(device: torch.device) -> tuple:
    return gpu_names(device)


def attention_generation(device: torch.device) -> str:
    return (attention_gpu(device) or ["any"])[-1]


def attention_entry(kernel: str, q: torch.Tensor, dim: int) -> dict[str, int]:
    """What was tuned for this GPU. The size class is the head's size and an element's bytes."""
    for gpu in attention_gpu(q.device):
        if (entry := TUNED.get((kernel, gpu, (dim, q.itemsize)))) is not None:
            return entry
    return {}


def attention_dim(q: torch.Tensor, v: torch.Tensor) -> int:
    return 1 << (max(q.shape[3], v.shape[3], 16) - 1).bit_length()


def attention_config(q: torch.Tensor, v: torch.Tensor, backward: bool) -> dict[str, Any]:
    generation, dim = attention_generation(q.device), attention_dim(q, v)
    # float32 is multiplied as three TF32 products, whose parts take as much room again.
    width = dim * (8 if q.dtype == torch.float32 else 2)
    table = ATTENTION_CONFIGS.get(generation, ATTENTION_CONFIGS["any"])
    rows, keys, warps, stages = table[min(max(width, 128), 1024)][backward]
    split = q.dtype == torch.float32 and generation.startswith("sm_") and dim < 256
    config = {"ROWS": rows, "KEYS": keys, "DIM": dim, "PRECISION": "tf32x3" if split else "ieee"}
    tuned = attention_entry("attention_backward" if backward else "attention_forward", q, dim)
    return {**config, "num_warps": warps, "num_stages": stages, **tuned}


def attention_strides(x: torch.Tensor) -> list[int] | None:
    """For a tensor descriptor; None on GPUs that gain nothing by one, or if none can show `x`."""
    if attention_generation(x.device) not in ("sm_90", "sm_100") or x.data_ptr() % 16:
        return None
    return attention_aligned(x.shape, x.stride(), x.itemsize)


@functools.lru_cache(4096)
def attention_aligned(shape: tuple, steps: tuple, itemsize: int) -> list[int] | None:
    strides = [step if size > 1 else 16 for size, step in zip(shape, steps, strict=True)]
    aligned = all(step > 0 and step * itemsize % 16 == 0 for step in strides[:-1])
    # A store writes whole pieces of 16 bytes, past the end of a row if need be.
    aligned &= len(shape) == 2 or shape[-1] * itemsize % 16 == 0
    return [*strides[:-1], 1] if aligned and steps[-1] == 1 and all(shape) else None


def attention_view(x: torch.Tensor, *block: int) -> Any:
    strides = attention_strides(x)
    if strides is None or math.prod(block) * x.itemsize < 128:  # the least that it copies
        return x, *x.stride(), x.shape[-2], x.shape[-1]
    return TensorDescriptor(x, list(x.shape), strides, [*[1] * (x.ndim - len(block)), *block])


def attention_results(q: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the result, laid out as q is; and for each query's log2 of its sum of weights."""
    (batch, heads, queries, size), width = q.shape, v.shape[3]
    like_q = width == size and q.stride(3) == 1
    out = torch.empty_like(q) if like_q else q.new_empty(batch, heads, queries, width)
    return out, attention_log_sums(q)


def attention_log_sums(q: torch.Tensor) -> torch.Tensor:
    batch, heads, queries, _ = q.shape
    return q.new_empty((batch * heads, (queries + 3) // 4 * 4), dtype=torch.float32)


def attention_run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spans: torch.Tensor | None,
    low: int,
    high: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Query i sees keys from i + low up to i + high, or as `spans`, [batch, 2, queries], say."""
    load_tuned()
    out, log_sums = attention_results(q, v)
    attention_launch([q, k, v, out], log_sums, spans, (low, high, scale), attention_on_hopper)
    return out, log_sums


def attention_launch(
    tensors: list[torch.Tensor],
    log_sums: torch.Tensor,
    spans: torch.Tensor | None,
    numbers: tuple[int, int, float],
    faster: Callable[..., bool] | None = None,
) -> None:
    """The forward pass. `faster` is tried first, and says whether it has done the work."""
    q, k, v, out = tensors
    if not out.numel():
        return
    batch, heads, queries, _ = q.shape
    sizes = (batch * heads, heads, heads // k.shape[1], queries, k.shape[2], *numbers)
    dim = attention_dim(q, v)
    with torch.cuda.device(q.device.index if q.is_cuda else -1):
        if spans is None and faster and faster(tensors, log_sums, sizes, dim):
            return
        config = attention_config(q, v, backward=False)
        rows, keys = config["ROWS"], config["KEYS"]
        blocks = ((q, rows), (k, keys), (v, keys), (out, rows))
        attention_forward[(batch * heads * triton.cdiv(queries, rows),)](
            *(attention_view(x, length, dim) for x, length in blocks),
            log_sums,
            log_sums if spans is None else spans,
            log_sums.stride(0),
            *sizes,
            LISTED=spans is not None,
            **config,
        )


def attention_on_hopper(
    tensors: list[torch.Tensor], log_sums: torch.Tensor, sizes: tuple, dim: int
) -> bool:
    def run(views: list[tuple[torch.Tensor, list[int]]]) -> None:
        from tritonize.ops.kernels.attention_hopper import hopper_launch

        hopper_launch(views, log_sums, sizes, dim)

    return attention_in_gluon(run, tensors, dim)


def attention_in_gluon(run: Callable[[list], None], tensors: list[torch.Tensor], dim: int) -> bool:
    """Run a Gluon kernel if it takes these. Gluon is experimental, and may not compile it."""
    q = tensors[0]
    suits = dim in (64, 128) and q.itemsize == 2 and q.shape[2] > 64
    if not (ATTENTION_HOPPER["wanted"] and suits and attention_generation(q.device) == "sm_90"):
        return False
    views = [(x, strides) for x in tensors if (strides := attention_strides(x))]
    if len(views) < len(tensors):
        return False
    try:
        run(views)
    except ATTENTION_GLUON_ERRORS as error:
        ATTENTION_HOPPER["wanted"] = False
        warnings.warn(f"attention uses its portable kernel, since: {error}", stacklevel=2)
    return ATTENTION_HOPPER["wanted"]


def attention_gradients(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sums: torch.Tensor,
    spans: torch.Tensor | None,
    low: int,
    high: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if not (out.numel() and k.numel()):
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    (batch, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    dq, dk, dv = torch.empty_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
    means, config = torch.empty_like(log_sums), attention_config(q, v, backward=True)
    rows, own, dim = config["ROWS"], config["KEYS"], config["DIM"]
    grad = grad if grad.stride(3) == 1 else grad.contiguous()
    if spans is not None:  # The queries that see a key: those that end after it, and start by it.
        each = torch.arange(keys, dtype=spans.dtype, device=q.device).expand(batch, 2, keys)
        spans = torch.searchsorted(spans.flip(1), each.contiguous(), right=True, out_int32=True)
    tensors, by_query = [q, k, v, grad, dq, dk, dv], [x[:, :queries] for x in (log_sums, means)]
    sizes = batch * key_heads, key_heads, heads // key_heads, queries, keys, 1 - high, 1 - low

    def on_hopper(views: list[tuple[torch.Tensor, list[int]]]) -> None:
        from tritonize.ops.kernels.attention_hopper_backward import hopper_launch_backward

        hopper_launch_backward(views, (*sizes, scale), dim)

    with torch.cuda.device(q.device.index if q.is_cuda else -1):
        attention_prepare[(batch * heads * triton.cdiv(queries, 32),)](
            *(attention_view(x, 32, dim) for x in (out, grad, dq)),
            *(means, means.stride(0), heads, queries),
            ROWS=32,
            DIM=dim,
        )
        if spans is not None or not attention_in_gluon(on_hopper, tensors + by_query, dim):
            blocks = zip(tensors, (rows, own, own, rows, rows, own, own), strict=True)
            attention_backward[(batch * key_heads * triton.cdiv(keys, own),)](
                *(attention_view(x, length, dim) for x, length in blocks),
                *(attention_view(x, rows) for x in by_query),
                means if spans is None else spans,
                *(*sizes, scale),
                LISTED=spans is not None,
                **config,
            )
    return dq.to(q.dtype), dk, dv
