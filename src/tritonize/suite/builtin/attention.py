"""Scaled dot-product attention, written out by hand, so that the scores go through memory."""

import torch

BATCH, HEADS, TOKENS, DIM = 2, 16, 2048, 64


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
    return scores.softmax(dim=-1) @ v


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(BATCH, HEADS, TOKENS, DIM, dtype=torch.bfloat16) for _ in range(3)]
