"""The 5-point Laplacian of a batch of grids, by slicing."""

import torch

BATCH, SIDE = 4, 4096


def laplacian(u: torch.Tensor) -> torch.Tensor:
    centre = u[:, 1:-1, 1:-1]
    north, south = u[:, :-2, 1:-1], u[:, 2:, 1:-1]
    west, east = u[:, 1:-1, :-2], u[:, 1:-1, 2:]
    return north + south + west + east - 4 * centre


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(BATCH, SIDE, SIDE)]
