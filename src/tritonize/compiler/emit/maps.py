"""Kernels without a reduction: flat, or in tiles where the axes do not merge."""

import math
from collections.abc import Sequence

import sympy

from tritonize.compiler.addresses import dense_offset, unit_axis
from tritonize.compiler.emit.frame import Group, as_multiple
from tritonize.compiler.emit.interleaved import print_interleaved
from tritonize.compiler.emit.lanes import LaneSkeleton
from tritonize.compiler.emit.parts import side_by_side
from tritonize.compiler.emit.skeleton import Context, Printed, Skeleton
from tritonize.compiler.expr import axes_of
from tritonize.compiler.plan import Kernel
from tritonize.compiler.traffic import bulk_accesses, reads_windows, steps_of
from tritonize.graph.sizes import Axis, product

Run = tuple[Axis, ...]


def print_map(kernel: Kernel, context: Context) -> Printed:
    if context.graph.backward:
        if printed := print_interleaved(kernel, context):
            return printed
        kernel = side_by_side(kernel)
    runs = _runs(kernel)
    return _tiled(kernel, context, runs) if len(runs) > 1 else _flat(kernel, context)


def _runs(kernel: Kernel) -> list[Run]:
    """The longest runs of axes that every access steps through as if they were one."""
    sizes = [expr.detail for op in ("size", "random") for expr in kernel.find(op)]
    for buffer, index in kernel.accesses():
        offset = dense_offset(buffer, index)
        sizes += index if offset is None else [offset]
    runs: list[Run] = []
    for axis in kernel.outer:
        if runs and all(as_multiple(size, (*runs[-1], axis)) for size in sizes):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def _flat(kernel: Kernel, context: Context) -> Printed:
    group = Group("i", kernel.outer, "inside")
    skeleton = Skeleton(kernel, context, [group], {"numel": kernel.rows})
    printer, start = skeleton.printer, "tl.program_id(0).to(tl.int64) * BLOCK"
    if kernel.outer and kernel.find("random"):
        skeleton.begin(f"start = {start}")
        start = "start"
        printer.random = lambda seed, place: (
            printer.call("{random_block}", seed, "start", "BLOCK")
            if skeleton.frame.grouped(place) == group.variable
            else None
        )
    if kernel.outer:
        skeleton.begin(f"i = {start} + tl.arange(0, BLOCK)", "inside = i < numel")
    printer.store(kernel.stores, skeleton.body)
    summary = "One program for each BLOCK elements." if kernel.outer else "One element."
    return skeleton.finish("kernel", "plan_flat", summary, "BLOCK")


def _length(run: Run, context: Context) -> int:
    return context.graph.example(product(axis.size for axis in run))


def _is_small(rows: Run, cols: Run, context: Context) -> bool:
    down, across = _length(rows, context), _length(cols, context)
    return down < 32 or down * across < 4096


def _is_ragged(run: Run, context: Context) -> bool:
    """Whether a side of a transposed tile is short, or leaves many lanes idle."""
    length = _length(run, context)
    return length < 0.9 * 64 * math.ceil(length / 64)


def _crossing(kernel: Kernel, context: Context, runs: Sequence[Run]) -> Run | None:
    """The axes along which a load moves through memory, where the store moves along the last."""
    *others, cols = runs
    accesses = [(b, i) for b, i in kernel.accesses() if axes_of(i) & set(cols)]
    # What is broadcast comes from the cache, in whatever order it is read.
    bulk = bulk_accesses(kernel)
    for access in (
        [x for x in accesses if x in bulk] if len(bulk) > len(kernel.stores) else accesses
    ):
        if rows := next((run for run in others if unit_axis(*access) in run), None):
            steps = steps_of(*access, context.graph)
            outwards = [run for run in runs if steps.get(run[-1], 0) > steps.get(rows[-1], 0)]
            for run in sorted(outwards, key=lambda run: steps[run[-1]]):
                if run is cols or not _is_ragged(rows, context):
                    break
                rows = run + rows
            return rows
    return None


def _sides(kernel: Kernel, context: Context, runs: Sequence[Run]) -> tuple[Run, Run, bool]:
    """A tile's rows and columns, and whether it is transposed on its way."""
    *others, cols = runs
    if crossing := _crossing(kernel, context, runs):
        while others[-1][0] not in crossing and _is_ragged(cols, context):
            cols = others.pop() + cols
        return crossing, cols, True
    # Sides that are too short to fill a tile take in the axes before them, at a division each.
    while (
        len(others) > 1
        and _length(cols, context) < 32
        and _are_adjacent(kernel, context, others[-1], cols)
    ):
        cols = others.pop() + cols
    rows = others[-1]
    for run in reversed(others[:-1]):
        if _is_small(rows, cols, context):
            rows = run + rows
    return rows, cols, False


def _are_adjacent(kernel: Kernel, context: Context, before: Run, run: Run) -> bool:
    """Whether only what is broadcast keeps two runs apart, and they fit a tile's width."""
    length, every = (
        _length(run, context),
        (steps_of(*x, context.graph) for x in bulk_accesses(kernel)),
    )
    return length * _length(before, context) <= 4096 and all(
        steps.get(before[-1]) == length * steps.get(run[-1], 0) for steps in every
    )


def _tiled(kernel: Kernel, context: Context, runs: Sequence[Run]) -> Printed:
    rows, cols, crossing = _sides(kernel, context, runs)
    batch = tuple(axis for axis in kernel.outer if axis not in rows + cols)
    # A literal tells Triton that the mask is the same for neighbours, which allows wide stores.
    width = product(axis.size for axis in cols)
    in_cols = f"col < {width if crossing and width.is_Integer else 'cols'}"
    groups = [
        Group("batch", batch),
        Group("row", rows, "row < rows"),
        Group("col", cols, in_cols),
    ]
    for group in groups[1:]:
        group.mask = f"({group.mask})"
    extents = dict(zip(["batches", "rows", "cols"], (g.variable.size for g in groups), strict=True))
    extents = {name: sympy.sympify(extent) for name, extent in extents.items()}
    skeleton = LaneSkeleton(kernel, context, groups, extents, (groups[1], groups[2]))
    skeleton.begin("tile = tl.program_id(0)", "across = (cols - 1) // BLOCK + 1")
    if batch:
        skeleton.begin(
            "down = (rows - 1) // ROWS + 1", "batch = (tile // across // down).to(tl.int64)"
        )
    skeleton.begin(
        f"row = (tile // across{' % down' * bool(batch)}).to(tl.int64) * ROWS"
        " + tl.arange(0, ROWS)[:, None]",
        "col = (tile % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]",
    )
    if not crossing:
        # Without this, one aligned load would make each thread take neighbours in every load.
        skeleton.begin("col = tl.multiple_of(col, [1, VECTOR])")
    skeleton.begin(f"inside = (row < rows) & ({in_cols})")
    skeleton.printer.whole_mask = "inside"
    skeleton.printer.store(kernel.stores, skeleton.body)
    plan = "plan_window" if reads_windows(kernel, strided=True) else "plan"
    if crossing:
        return skeleton.finish("tiles", f"{plan}_transpose", "One program a tile.", "ROWS", "BLOCK")
    summary = "One program a tile, and VECTOR neighbours a thread."
    return skeleton.finish("tiles", f"{plan}_tiles", summary, "ROWS", "BLOCK", "VECTOR")
