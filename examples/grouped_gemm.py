"""One matrix product for each expert, with uneven numbers of tokens."""

import torch


def grouped_gemm(tokens, weights):
    return [x @ w for x, w in zip(tokens, weights, strict=True)]


def get_inputs():
    counts = [1024 + expert * 1237 % 2048 for expert in range(8)]
    return [
        [torch.randn(count, 1024, dtype=torch.bfloat16) for count in counts],
        [torch.randn(1024, 1024, dtype=torch.bfloat16) for _ in counts],
    ]
