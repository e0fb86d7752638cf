"""A sparse matrix in CSR form times a vector: a band of 27 entries a row."""

import torch

ROWS, PER_ROW = 2**21, 27


def spmv(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.mv(matrix, x)


def get_inputs() -> list[torch.Tensor]:
    starts = torch.arange(ROWS + 1, dtype=torch.int32) * PER_ROW
    first = (torch.arange(ROWS, dtype=torch.int32) - PER_ROW // 2).clamp(0, ROWS - PER_ROW)
    columns = first[:, None] + torch.arange(PER_ROW, dtype=torch.int32)
    values = torch.randn(ROWS * PER_ROW)
    matrix = torch.sparse_csr_tensor(starts, columns.flatten(), values, (ROWS, ROWS))
    return [matrix, torch.randn(ROWS)]
