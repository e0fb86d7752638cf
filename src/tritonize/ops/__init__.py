"""Kernels that the compiler cannot derive. None calls the vendor's library."""

from tritonize.ops.attending import attention
from tritonize.ops.decoding import paged_attention
from tritonize.ops.fourier import fft, fft_conv, ifft, irfft, rfft
from tritonize.ops.grouped import grouped_mm
from tritonize.ops.sparse import spmv, spmv_plan

__all__ = [
    "attention",
    "fft",
    "fft_conv",
    "grouped_mm",
    "ifft",
    "irfft",
    "paged_attention",
    "rfft",
    "spmv",
    "spmv_plan",
]
