"""The loss over Llama 3's vocabulary, for 4,096 tokens. Optimize it with --backward."""

import torch
import torch.nn.functional as F


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float(), targets)


def get_inputs():
    return [torch.randn(4096, 128256, dtype=torch.bfloat16), torch.randint(0, 128256, (4096,))]
