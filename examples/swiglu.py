"""The gate of Llama 3 8B's feed-forward layer, for 8,192 tokens. Optimize it with --backward."""

import torch
import torch.nn.functional as F


def swiglu(gate, up):
    return F.silu(gate) * up


def get_inputs():
    return [torch.randn(8192, 14336, dtype=torch.bfloat16) for _ in range(2)]
