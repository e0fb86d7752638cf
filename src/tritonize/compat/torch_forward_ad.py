"""Whether forward-mode AD is on, which PyTorch has no public way to ask."""

from torch.autograd import forward_ad


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0
