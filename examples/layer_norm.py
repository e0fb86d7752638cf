"""LayerNorm as a module, in the KernelBench format."""

import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width, dtype=torch.bfloat16)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(32768, 4096, dtype=torch.bfloat16)]


def get_init_inputs():
    return [4096]
