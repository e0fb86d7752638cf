"""How a kernel moves through memory at the example's size. This chooses schedules, never values."""

import dataclasses
from collections import Counter

import sympy

from tritonize.compiler.addresses import unit_axis
from tritonize.compiler.arrays import Index
from tritonize.compiler.expr import Buffer, Lookup, axes_of
from tritonize.compiler.plan import Kernel
from tritonize.graph.nodes import Graph
from tritonize.graph.sizes import Axis, axes_in

Access = tuple[Buffer, Index]

_SMALLEST_WINDOW = 4


def bulk_accesses(kernel: Kernel) -> list[Access]:
    """The loads and stores that move along every axis. The others mostly hit the cache."""
    axes = {*kernel.outer, *kernel.inner}
    return [access for access in kernel.accesses() if axes_of(access[1]) >= axes]


def steps_of(buffer: Buffer, index: Index, graph: Graph) -> dict[Axis, int]:
    """How many elements an access moves for one step along each axis that it is linear in."""
    steps, stride = Counter[Axis](), 1
    for dim in reversed(buffer.order or range(len(index))):
        for axis in axes_in(index[dim]):
            slope = sympy.expand(index[dim]).coeff(axis)
            if slope != 0 and not axes_in(slope) and not isinstance(axis, Lookup):
                steps[axis] += abs(graph.example(slope)) * stride
        stride *= max(graph.example(buffer.shape[dim]), 1)
    return dict(steps)


def reduces_columns(kernel: Kernel) -> bool:
    """Whether neighbours in memory belong to different rows, for most of what the kernel moves."""
    along = [access for access in kernel.accesses() if axes_of(access[1]) & set(kernel.inner)]
    votes = [unit_axis(*access) in kernel.outer for access in bulk_accesses(kernel) or along]
    # A tie goes to the first load, since every pass repeats it.
    return 2 * sum(votes) + sum(votes[:1]) > len(votes)


def reads_windows(kernel: Kernel, strided: bool = False) -> bool:
    """Whether an element takes many loads of one tensor; with `strided`, as windows that skip."""
    loads = [access for access in bulk_accesses(kernel) if access[0] in kernel.reads()]
    if strided:
        loads = [(buffer, index) for buffer, index in loads if any(map(_skips, index))]
    return max(Counter(buffer for buffer, _ in loads).values(), default=0) >= _SMALLEST_WINDOW


def _skips(place: sympy.Expr) -> bool:
    slopes = [place.coeff(axis) for axis in axes_in(place)]
    return bool(slopes) and all(slope.is_Integer and abs(slope) > 1 for slope in slopes)


def by_steps(kernel: Kernel, axes: tuple[Axis, ...], graph: Graph) -> tuple[Axis, ...]:
    """`axes` from the outermost in, as the first tensor that the kernel reads in bulk has them."""
    bulk = bulk_accesses(kernel) if len(axes) > 1 else []
    steps = steps_of(*bulk[0], graph) if bulk else {}
    return tuple(sorted(axes, key=lambda axis: -steps[axis])) if steps.keys() >= {*axes} else axes


def in_memory_order(kernel: Kernel, graph: Graph) -> Kernel:
    """The same reductions, with neighbouring lanes at neighbouring addresses."""
    outer = by_steps(kernel, kernel.outer, graph) if reduces_columns(kernel) else kernel.outer
    return dataclasses.replace(kernel, outer=outer, inner=by_steps(kernel, kernel.inner, graph))


def inner_runs(kernel: Kernel, graph: Graph) -> list[tuple[Axis, ...]]:
    """The inner axes, outermost first, in the runs that every access steps through as one."""
    every = [steps_of(*access, graph) for access in kernel.accesses()]
    runs: list[tuple[Axis, ...]] = []
    for axis in by_steps(kernel, kernel.inner, graph):
        size = graph.example(axis.size)
        if runs and all(steps.get(runs[-1][-1], 0) == steps.get(axis, 0) * size for steps in every):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs
