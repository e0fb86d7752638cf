"""A transpose into new memory, where reads and writes cannot both run along a row."""

import torch


def transpose(x):
    return x.t().contiguous()


def get_inputs():
    return [torch.randn(8192, 8192)]
