"""Install every mend of Triton's interpreter."""

import functools

from tritonize.compat import (
    triton_arithmetic,
    triton_executor,
    triton_libdevice,
    triton_reductions,
    triton_syntax,
)
from tritonize.compat.triton_jit import interpreting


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
