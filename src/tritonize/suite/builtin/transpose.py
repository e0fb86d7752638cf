"""A transpose into new memory, where reads and writes cannot both run along a row."""

import torch

SIDE = 8192


def transpose(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(SIDE, SIDE)]
