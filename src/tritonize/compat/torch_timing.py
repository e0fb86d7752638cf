"""The private parts of torch that timing needs."""

import torch

# A slower clock only makes the wait longer, and the timer notices one that was too short.
_CYCLES_PER_US = 2000


def hold_stream(microseconds: float) -> None:
    """Queue a kernel that keeps the current stream busy for about this long, touching no memory."""
    torch.cuda._sleep(int(microseconds * _CYCLES_PER_US))


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises whenever PyTorch changes the tensor in place."""
    return tensor._version
