"""Triton's interpreter, mended so that it computes what a GPU would."""

from tritonize.compat.triton_executor import FalsePromise, OutOfBounds
from tritonize.compat.triton_jit import interpreting
from tritonize.compat.triton_mending import mend
from tritonize.compat.triton_schedule import OverBudget, scheduled

__all__ = ["FalsePromise", "OutOfBounds", "OverBudget", "interpreting", "mend", "scheduled"]
