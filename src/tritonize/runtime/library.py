"""What a file needs around the kernel library: checks, and results without values for tracers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonize.runtime.checks import check_tensor


def check_csr(name: str, matrix: Any, dtype: torch.dtype, ndim: int, beside: Any = None) -> None:
    check_tensor(name, matrix, dtype, ndim, beside)
    if matrix.layout != torch.sparse_csr:
        raise TypeError(f"{name} must have the layout torch.sparse_csr, not {matrix.layout}")


def check_factors(
    a_name: str, a: Sequence, b_name: str, b: Sequence, dtype: torch.dtype, axis: int = 0
) -> None:
    if len(a) != len(b):
        raise ValueError(f"{b_name} must have the length of {a_name}, {len(a)}, not {len(b)}")
    for k, (x, y) in enumerate(zip(a, b, strict=True)):
        check_tensor(f"{a_name}[{k}]", x, dtype, 2, a[0])
        check_tensor(f"{b_name}[{k}]", y, dtype, 2, x)
        if x.shape[1] != y.shape[axis]:
            raise ValueError(
                f"{a_name}[{k}].shape[1] must be {b_name}[{k}].shape[{axis}]; "
                f"got {x.shape[1]} and {y.shape[axis]}"
            )


def empty_fft_dft(
    x: torch.Tensor, n: int, dim: int, count: int, real: bool = False, **options: Any
) -> torch.Tensor:
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    return x.new_empty(shape, dtype=torch.float32 if real else torch.complex64)


def empty_fft_convolve(x: torch.Tensor, spectrum: torch.Tensor, n: int, count: int) -> torch.Tensor:
    return x.new_empty((*torch.broadcast_shapes(x.shape[:-1], spectrum.shape[:-1]), count))


def empty_spmv_csr(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(matrix.shape[0])


def empty_grouped_lists(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.new_empty(x.shape[0], y.shape[1]) for x, y in zip(a, b, strict=True)]


def empty_grouped_ragged(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    return a.new_empty((*offs.shape[: 3 - b.ndim], a.shape[0], b.shape[-1]))


def empty_attention_whole(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, **mask: Any
) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def with_stand_ins(run: Callable, **stand_ins: Callable) -> Callable:
    """A tracer replaces `launch`. It must not build tables or read addresses either."""
    return lambda *args, **options: run(*args, **options, **(stand_ins if options else {}))
