"""Elementwise work whose result is joined from equal parts, as the gradient of `chunk` is.

Over the whole result, each lane would work out every part and keep one. Over the length of one
part, it stores them all, and what they share is loaded once.
"""

import dataclasses

import sympy

from tritonize.compiler.expr import COMPARISONS
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import Axis, Size, new_axis, quotient

_MOST_PARTS = 4


def side_by_side(kernel: Kernel) -> Kernel:
    """The kernel with a store for each part; or as it is, if it has no such parts."""
    for axis, length in _borders(kernel):
        count = quotient(axis.size, length)
        if length == 1 or count is None or count not in range(2, _MOST_PARTS + 1):
            continue
        within = new_axis(length)
        parts = [kernel.rewritten({axis: within + k * length}) for k in range(count)]
        joined = dataclasses.replace(
            kernel,
            outer=tuple(within if each is axis else each for each in kernel.outer),
            stores=tuple(store for part in parts for store in part.stores),
            labels={expr: label for part in parts[::-1] for expr, label in part.labels.items()},
        )
        if not any(other is within for other, _ in _borders(joined)):
            return joined
    return kernel


def _borders(kernel: Kernel) -> list[tuple[Axis, Size]]:
    """Each axis that is compared with a place that does not move, and that place."""
    pairs = [each.args for op in COMPARISONS for each in kernel.find(op)]
    return [
        (axis, sympy.sympify(border.detail))
        for place, border in pairs
        if place.op == "size" and border.op in ("size", "const") and not border.axes
        for axis in place.axes
        if axis in kernel.outer and place.detail.is_integer
    ]
