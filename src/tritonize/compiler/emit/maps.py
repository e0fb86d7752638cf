"""Kernels without a reduction: flat, or in tiles where the axes do not merge."""

from collections.abc import Sequence

import sympy

from tritonize.compiler.addresses import dense_offset, unit_axis
from tritonize.compiler.emit.frame import Group, as_multiple
from tritonize.compiler.emit.skeleton import Context, Printed, Skeleton
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import Axis, axes_in, product

Run = tuple[Axis, ...]


def print_map(kernel: Kernel, context: Context) -> Printed:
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


def _is_small(rows: Run, cols: Run, context: Context) -> bool:
    down, across = (context.graph.example(product(a.size for a in run)) for run in (rows, cols))
    return down < 32 or down * across < 4096


def _tiled(kernel: Kernel, context: Context, runs: Sequence[Run]) -> Printed:
    *others, cols = runs
    units = [
        unit_axis(buffer, index)
        for buffer, index in kernel.accesses()
        if any(axes_in(place) & set(cols) for place in index)
    ]
    crossing = next((run for run in others if set(run) & set(units)), None)
    rows = crossing or others[-1]
    # Rows that are too few to fill a tile take in the axes before them, at a division each.
    for run in reversed(others[:-1]):
        if not crossing and _is_small(rows, cols, context):
            rows = run + rows
    batch = tuple(axis for axis in kernel.outer if axis not in rows + cols)
    groups = [
        Group("batch", batch),
        Group("row", rows, "row < rows"),
        Group("col", cols, "col < cols"),
    ]
    for group in groups[1:]:
        group.mask = f"({group.mask})"
    extents = dict(zip(["batches", "rows", "cols"], (g.variable.size for g in groups), strict=True))
    skeleton = Skeleton(kernel, context, groups, {k: sympy.sympify(v) for k, v in extents.items()})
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
    skeleton.begin("inside = (row < rows) & (col < cols)")
    skeleton.printer.whole_mask = "inside"
    skeleton.printer.store(kernel.stores, skeleton.body)
    if crossing:
        return skeleton.finish("tiles", "plan_transpose", "One program a tile.", "ROWS", "BLOCK")
    summary = "One program a tile, and VECTOR neighbours a thread."
    return skeleton.finish("tiles", "plan_tiles", summary, "ROWS", "BLOCK", "VECTOR")
