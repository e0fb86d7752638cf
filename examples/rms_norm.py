"""RMSNorm as in Llama, for 16,384 tokens. Optimize it with --backward."""

import torch


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * (wide * scale).to(x.dtype)


def get_inputs():
    return [torch.randn(16384, 4096, dtype=torch.bfloat16), torch.randn(4096, dtype=torch.bfloat16)]
