"""The private parts of `torch.cuda` that launchers use, above all those that Inductor wrote."""

import contextlib
from collections.abc import Iterator, Sequence
from unittest import mock

import torch


@contextlib.contextmanager
def without_device_calls(guard: type) -> Iterator[None]:
    """`guard` stands in for the device guard, and the current stream is the default one."""
    with (
        mock.patch.object(torch.cuda, "_DeviceGuard", guard),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
        mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided),
    ):
        yield


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")
