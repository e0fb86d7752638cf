"""Flash attention in bf16, which rounds the weights before the second product."""

import torch
import triton
import triton.language as tl


def reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def get_inputs():
    return [torch.randn(4, 512, 64, dtype=torch.bfloat16) for _ in range(3)]


@triton.jit
def attention(
    q_ptr, k_ptr, v_ptr, out_ptr, queries, keys, scale, DIM: tl.constexpr, TILE: tl.constexpr
):
    head, d = tl.program_id(1), tl.arange(0, DIM)[None, :]
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    q = tl.load(q_ptr + (head * queries + row) * DIM + d, mask=row < queries, other=0.0)
    top = tl.full([TILE, 1], -float("inf"), tl.float32)
    total = tl.zeros([TILE, 1], tl.float32)
    out = tl.zeros([TILE, DIM], tl.float32)
    for start in range(0, keys, TILE):
        key = start + tl.arange(0, TILE)
        at = (head * keys + key[:, None]) * DIM + d
        k = tl.load(k_ptr + at, mask=key[:, None] < keys, other=0.0)
        v = tl.load(v_ptr + at, mask=key[:, None] < keys, other=0.0)
        scores = tl.where(key[None, :] < keys, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        out = out * fade + tl.dot(weights.to(tl.bfloat16), v)
        top = higher
    tl.store(out_ptr + (head * queries + row) * DIM + d, out / total, mask=row < queries)


def candidate(q, k, v):
    (heads, queries, dim), keys = q.shape, k.shape[1]
    if dim not in (16, 32, 64, 128) or v.shape[2] != dim or not keys:
        raise ValueError("heads must be 16, 32, 64 or 128 wide, and there must be a key")
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    attention[triton.cdiv(queries, 64), heads](q, k, v, out, queries, keys, dim**-0.5, dim, 64)
    return out
