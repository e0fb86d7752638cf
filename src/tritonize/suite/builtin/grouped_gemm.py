"""One matrix product for each expert of a mixture, with uneven numbers of tokens."""

import torch

GROUPS, TOKENS, INNER, COLUMNS = 16, 2048, 4096, 2048


def grouped_gemm(tokens: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x @ w for x, w in zip(tokens, weights, strict=True)]


def get_inputs() -> list[list[torch.Tensor]]:
    # From a half of TOKENS to one and a half, in no order.
    counts = [TOKENS // 2 + group * 1237 % TOKENS for group in range(GROUPS)]
    return [
        [torch.randn(count, INNER, dtype=torch.bfloat16) for count in counts],
        [torch.randn(INNER, COLUMNS, dtype=torch.bfloat16) for _ in counts],
    ]
