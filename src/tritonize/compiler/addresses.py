"""Where an index lies in memory, and which axes run along it."""

from collections import Counter

import sympy

from tritonize.compiler.arrays import Index
from tritonize.compiler.expr import Buffer, axes_of
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import Axis, Size, axes_in, flatten, recombined


def dense_offset(buffer: Buffer, index: Index) -> Size | None:
    """The offset if the buffer has no gaps and the example's layout; None if it had gaps."""
    if buffer.order is None:
        return None
    sizes = [buffer.shape[dim] for dim in buffer.order]
    return recombined(sympy.expand(flatten([index[dim] for dim in buffer.order], sizes)))


def unit_axis(buffer: Buffer, index: Index) -> Axis | None:
    """The axis along which this access moves through memory in the smallest steps."""
    order = buffer.order or range(len(index))
    for dim in reversed(order):
        if buffer.shape[dim] != 1:
            axes = sorted(axes_in(index[dim]), key=lambda axis: axis.dummy_index)
            return next(
                (a for a in axes if abs(index[dim].coeff(a)) == 1), axes[0] if axes else None
            )
    return None


def reduces_columns(kernel: Kernel) -> bool:
    """Whether neighbours in memory belong to different rows, for most of what the kernel reads."""
    inner = set(kernel.inner)
    votes = Counter(
        unit_axis(buffer, index) in kernel.outer
        for buffer, index in kernel.accesses()
        if axes_of(index) & inner
    )
    return votes[True] > votes[False]
