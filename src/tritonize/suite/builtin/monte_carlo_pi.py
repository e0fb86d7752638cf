"""Estimate pi from random points in the unit square."""

import torch

POINTS = 10**8


def monte_carlo_pi(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.rand(n, device="cuda")
    y = torch.rand(n, device="cuda")
    hits = (x * x + y * y <= 1).sum()
    return 4 * hits / n, hits


def get_inputs() -> list[int]:
    return [POINTS]
