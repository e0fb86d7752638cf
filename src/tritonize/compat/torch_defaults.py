"""What `torch.set_default_device` has been told."""

import torch


def default_device_setting() -> object | None:
    """An object that is new after each call of `torch.set_default_device`; None if it is unset.

    `torch.get_default_device` cannot tell a default that is the CPU from no default.
    """
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
