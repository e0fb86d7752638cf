"""Run foreign code in a child process. Nothing on the parent's side imports torch."""

from tritonize.worker.errors import WorkerError
from tritonize.worker.limits import Limits
from tritonize.worker.worker import Worker

__all__ = ["Limits", "Worker", "WorkerError"]
