"""Triton's interpreter, mended so that it computes what a GPU would."""

import functools

from tritonize.compat import (
    triton_arithmetic,
    triton_executor,
    triton_libdevice,
    triton_reductions,
    triton_syntax,
)
from tritonize.compat.triton_executor import FalsePromise, OutOfBounds
from tritonize.compat.triton_jit import interpreting
from tritonize.compat.triton_schedule import OverBudget, scheduled

__all__ = ["FalsePromise", "OutOfBounds", "OverBudget", "interpreting", "mend", "scheduled"]


@functools.cache
def mend() -> None:
    """Mend the interpreter for the rest of this process. Call it before importing any kernel.

    A kernel that fails raises `InterpreterError`, whose message names the source line and whose
    `__cause__` is the failure itself, such as `OutOfBounds`.
    """
    if not interpreting():
        raise RuntimeError("Set TRITON_INTERPRET=1 before Triton is first imported.")
    triton_executor.install()
    triton_syntax.install()
    triton_arithmetic.install()
    triton_libdevice.install()
    triton_reductions.install()
