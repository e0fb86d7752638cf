"""PyTorch's product of int8 matrices, which has no public name."""

import torch


def int8_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(left, right)
