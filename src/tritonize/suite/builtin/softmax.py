"""Softmax along rows, written out by hand."""

import torch

ROWS, COLUMNS = 16384, 8192


def softmax(x: torch.Tensor) -> torch.Tensor:
    shifted = x - x.max(dim=1, keepdim=True)[0]
    weights = shifted.exp()
    return weights / weights.sum(dim=1, keepdim=True)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16)]
