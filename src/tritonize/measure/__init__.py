"""How fast a call is on the GPU. Importing this package alone does not import torch."""

WORKER_ENV = {"TRITON_INTERPRET": "0"}
"""The environment of a worker that times: the interpreter's time is never speed."""
