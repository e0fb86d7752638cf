"""TSVC's first loop: read once, and write once into memory that the caller gave."""

import torch

LENGTH = 2**26


def s000(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a[:] = b + 1
    return a


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(LENGTH), torch.randn(LENGTH)]
