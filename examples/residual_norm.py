"""What joins two blocks of a transformer: a bias, the residual sum and an RMSNorm.

tritonize optimize examples/residual_norm.py --backward -o examples/residual_norm_triton.py
"""

import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(width, dtype=torch.bfloat16))
        self.weight = torch.nn.Parameter(torch.ones(width, dtype=torch.bfloat16))

    def forward(self, x, residual):
        total = x.float() + self.bias + residual
        scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)


def get_inputs():
    return [torch.randn(16384, 4096, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [4096]
