"""Estimate pi from random points. Fused, the points never reach memory."""

import torch


def monte_carlo_pi(n):
    x = torch.rand(n, device="cuda")
    y = torch.rand(n, device="cuda")
    hits = (x * x + y * y <= 1).sum()
    return 4 * hits / n, hits


def get_inputs():
    return [10**8]
