"""Kernels that the compiler cannot derive. None calls the vendor's library."""

from tritonize.ops.fourier import fft, fft_conv, ifft, irfft, rfft
from tritonize.ops.grouped import grouped_mm
from tritonize.ops.sparse import spmv, spmv_plan

__all__ = ["fft", "fft_conv", "grouped_mm", "ifft", "irfft", "rfft", "spmv", "spmv_plan"]
