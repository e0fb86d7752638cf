"""Rotary position embedding as in Llama 3 8B. Optimize it with --backward."""

import torch


def _rotated(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def rotary(q, k, cos, sin):
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def get_inputs():
    batch, tokens, width = 4, 4096, 128
    # Heads are a view of each token's projection. Only q and k get gradients.
    q, k = (
        torch.randn(batch, tokens, heads, width, dtype=torch.bfloat16).transpose(1, 2)
        for heads in (32, 8)
    )
    rates = 500_000 ** (torch.arange(0, width, 2) / -width)
    angles = torch.outer(torch.arange(tokens), rates).repeat(1, 2)
    return [
        q.requires_grad_(),
        k.requires_grad_(),
        angles.cos().bfloat16(),
        angles.sin().bfloat16(),
    ]
