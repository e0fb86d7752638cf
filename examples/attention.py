"""Causal attention, written out by hand. The scores go through memory several times."""

import math

import torch


def attention(q, k, v):
    length, size = q.shape[-2:]
    scores = q @ k.transpose(-2, -1) / math.sqrt(size)
    future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
    return weights @ v


def get_inputs():
    return [torch.randn(2, 16, 2048, 128, dtype=torch.bfloat16) for _ in range(3)]
