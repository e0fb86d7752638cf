"""Guess whether workers will find a GPU, seconds before one of them has imported torch."""

import os


def gpu_is_likely() -> bool:
    drivers = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, drivers))
