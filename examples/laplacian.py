"""The 5-point Laplacian of a batch of grids, by slicing."""

import torch


def laplacian(u):
    centre = u[:, 1:-1, 1:-1]
    north, south = u[:, :-2, 1:-1], u[:, 2:, 1:-1]
    west, east = u[:, 1:-1, :-2], u[:, 1:-1, 2:]
    return north + south + west + east - 4 * centre


def get_inputs():
    return [torch.randn(4, 4096, 4096)]
