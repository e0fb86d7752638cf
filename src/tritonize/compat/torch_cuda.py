"""The private parts of `torch.cuda` that launchers use, above all those that Inductor wrote."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def without_device_calls(guard: type) -> Iterator[None]:
    """`guard` stands in for the device guard, and the current stream is the default one."""
    with (
        mock.patch.object(torch.cuda, "_DeviceGuard", guard),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        yield
