"""Softmax written out by hand: five kernels in eager PyTorch, and one here."""

import torch


def softmax(x):
    shifted = x - x.max(dim=1, keepdim=True)[0]
    weights = shifted.exp()
    return weights / weights.sum(dim=1, keepdim=True)


def get_inputs():
    return [torch.randn(16384, 8192, dtype=torch.bfloat16)]
