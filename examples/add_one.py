"""The simplest kernel there is: read once, write once."""

import torch


def add_one(b):
    return b + 1


def get_inputs():
    return [torch.randn(2**26)]
