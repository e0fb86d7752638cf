"""How fast a call is on the GPU. Importing this package alone does not import torch."""

WORKER_ENV = {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
"""The environment of a worker that times.

The interpreter's time is never speed, and Inductor's pool of compilers takes longer to start than
it saves on a few kernels.
"""

OUT_OF_MEMORY = "out of device memory"

SUITE_PID = "TRITONIZE_SUITE_PID"
"""The variable that tells a task which other processes on the GPU are parked while it is timed."""
