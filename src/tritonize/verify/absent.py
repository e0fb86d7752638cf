"""Answer a candidate's questions about a GPU that is not there."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from tritonize.compat.triton_jit import stand_in_driver


@contextlib.contextmanager
def stand_in_gpu() -> Iterator[None]:
    """Tensors claim to be on a GPU, so code that caches them asks whether a graph is captured."""
    with stand_in_driver(), contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            idle = mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False)
            stack.enter_context(idle)
        yield
