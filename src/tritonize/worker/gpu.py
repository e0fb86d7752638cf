"""Whether workers will find a GPU, known seconds before one of them has imported torch."""

import os

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
"""The environment of a worker that only compiles. It forks, so CUDA must never start in it."""


def gpu_is_likely() -> bool:
    drivers = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, drivers))
