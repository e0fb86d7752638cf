"""The launches of `tritonize.ops` that ask most of a GPU. No tensor here has storage."""

import torch

from tritonize import ops
from tritonize.ops.kernels.attention import attention_gradients, attention_run
from tritonize.ops.kernels.spmv import spmv_run
from tritonize.ops.kernels.spmv_sliced import Sliced, spmv_sliced


def _empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="cuda")


def fft_on_chip():
    ops.fft(_empty(4096, 16384, dtype=torch.complex64))


def fft_conv():
    ops.fft_conv(_empty(8192, 2048, dtype=torch.float32), _empty(2049, dtype=torch.complex64))


def fft_in_passes():
    ops.fft(_empty(64, 1 << 20, dtype=torch.complex64))


def spmv():
    starts, columns = _empty(1 << 24, dtype=torch.int64), _empty(1 << 28, dtype=torch.int64)
    values, x = _empty(1 << 28, dtype=torch.float64), _empty(1 << 24, dtype=torch.float64)
    spmv_run(starts, columns, values, x)


def sliced():
    values, steps = _empty(1 << 28, dtype=torch.float64), _empty(1 << 28, dtype=torch.int16)
    firsts, starts = _empty(1 << 24, dtype=torch.int32), _empty(1 << 17, dtype=torch.int64)
    matrix = Sliced(values, steps, firsts, starts, rows=1 << 22, width=4)
    spmv_sliced(matrix, _empty(1 << 22, dtype=torch.float64))


def _grouped(tokens, k, n):
    a, b = _empty(tokens, k, dtype=torch.bfloat16), _empty(8, k, n, dtype=torch.bfloat16)
    ops.grouped_mm(a, b, _empty(8, dtype=torch.int32))


def grouped_large():
    _grouped(16384, 4096, 4096)


def grouped_small():
    """The larger of the two small tiles, on a card of any size."""
    _grouped(32 * torch.cuda.get_device_properties().multi_processor_count, 4096, 256)


def grouped_unaligned():
    _grouped(16384, 4095, 4095)


def get_inputs():
    return []


def attention():
    q = _empty(2, 8, 4096, 128, dtype=torch.bfloat16)
    spans = _empty(2, 2, 4096, dtype=torch.int32)
    out, log_sums = attention_run(q, q, q, spans, 0, 0, 0.1)
    attention_gradients(q, q, q, q, out, log_sums, spans, 0, 0, 0.1)


def unlisted_attention():
    """On sm_90 these are the Gluon kernels."""
    for size in (64, 128):
        q = _empty(2, 8, 4096, size, dtype=torch.bfloat16)
        mask = None, -4096, 1, 0.1
        attention_gradients(q, q, q, q, *attention_run(q, q, q, *mask), *mask)


def portable_attention():
    spans = _empty(2, 2, 4096, dtype=torch.int32)
    for size in (64, 128):
        q = _empty(2, 8, 4096, size, dtype=torch.bfloat16)
        attention_gradients(q, q, q, q, *attention_run(q, q, q, spans, 0, 0, 0.1), spans, 0, 0, 0.1)


def widest_attention():
    q = _empty(2, 8, 4096, 256, dtype=torch.float32)
    attention_gradients(q, q, q, q, *attention_run(q, q, q, None, -4096, 1, 0.1), None, 0, 1, 0.1)


def paged():
    q, cache = _empty(1, 64, 256, dtype=torch.float32), _empty(99, 16, 1, 256, dtype=torch.float32)
    table, lengths = _empty(1, 99, dtype=torch.int32), _empty(1, dtype=torch.int32)
    ops.paged_attention(q, cache, cache, table, lengths)
