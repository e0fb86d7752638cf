"""One Jacobi step for a sparse system in CSR form, with a band of 27 entries a row."""

import torch

ROWS, PER_ROW = 2**21, 27


def jacobi_step(matrix, x, b, diagonal):
    residual = b - matrix @ x
    return x + residual / diagonal


def get_inputs():
    starts = torch.arange(ROWS + 1, dtype=torch.int32) * PER_ROW
    first = (torch.arange(ROWS, dtype=torch.int32) - PER_ROW // 2).clamp(0, ROWS - PER_ROW)
    columns = first[:, None] + torch.arange(PER_ROW, dtype=torch.int32)
    values = torch.randn(ROWS * PER_ROW)
    matrix = torch.sparse_csr_tensor(starts, columns.flatten(), values, (ROWS, ROWS))
    return [matrix, torch.randn(ROWS), torch.randn(ROWS), 1 + torch.rand(ROWS)]
