"""Kernels that scan: with each row in registers, or in a loop that carries what came before."""

from collections.abc import Callable

from tritonize.compiler.emit.pairs import exponential_sums, with_reciprocals
from tritonize.compiler.emit.primitives import combined, reduction_call, scan_call, triton_type
from tritonize.compiler.emit.rows import (
    DOWN_COLUMNS,
    emit_loops,
    in_passes,
    masked,
    resident_skeleton,
    resident_summary,
    row_skeleton,
)
from tritonize.compiler.emit.skeleton import Context, Printed, Skeleton
from tritonize.compiler.emit.statements import Printer, Scope
from tritonize.compiler.emit.text import indented, tidy
from tritonize.compiler.expr import Expr, identity
from tritonize.compiler.plan import Kernel
from tritonize.compiler.traffic import reduces_columns
from tritonize.graph.sizes import python

# By whether it scans columns. A scan needs more registers an element than a reduction does.
_LONGEST_RESIDENT = {False: 4096, True: 64}


def print_scan(kernel: Kernel, context: Context) -> list[Printed]:
    """The variants, the first with the condition that chooses it."""
    columns = reduces_columns(kernel)
    looped, longest = _looped_columns if columns else _looped_rows, _LONGEST_RESIDENT[columns]
    kernel = with_reciprocals(kernel)
    if kernel.cols.is_Integer and kernel.cols > longest:
        return [looped(kernel, context)]
    resident = _resident(kernel, context, columns)
    if kernel.cols.is_Integer:
        return [resident]
    resident.condition = tidy(f"{python(kernel.cols)} <= {longest}")
    return [resident, looped(kernel, context)]


def _resident(kernel: Kernel, context: Context, columns: bool) -> Printed:
    skeleton = resident_skeleton(kernel, context, columns)
    printer = skeleton.printer

    def emit(scan: Expr, scope: Scope) -> None:
        block = _whole_tile(printer, scan, scope)
        text = scan_call(scan, block, int(bool(kernel.outer) and not columns))
        scope.add(printer.linked(f"{printer.name(scan)} = {text}"), printer.origin(scan))

    printer.scan = emit
    printer.store(kernel.stores, skeleton.body)
    kind = "scan_columns" if columns else "scan_rows"
    summary = resident_summary(kernel, columns)
    return skeleton.finish(kind, f"plan_{kind}", summary, "ROWS", "BLOCK")


def _whole_tile(printer: Printer, scan: Expr, scope: Scope) -> str:
    """Terms that are the same in every row get a tile of full size too.

    Triton's scans can be wrong where several threads hold one element.
    """
    return masked(printer, scan, scope, "inside")


def _carrying(skeleton: Skeleton, shape: str) -> Callable[[Expr, Scope], None]:
    """Emits a scan inside a loop. `shape` is that of the carry: one number for each row."""
    printer = skeleton.printer

    def emit(scan: Expr, scope: Scope) -> None:
        name = printer.name(scan)
        terms, carry = (printer.name((scan, wish), wish) for wish in ("terms", "carry"))
        start = printer.text(identity(scan.detail[0], scan.dtype), scope)
        skeleton.body.add(f"{carry} = tl.full({shape}, {start}, {triton_type(scan.dtype)})")
        whole = reduction_call(scan, terms, 0, keep=shape != "[]")
        for statement in (
            f"{terms} = {_whole_tile(printer, scan, scope)}",
            f"{name} = {combined(scan, carry, scan_call(scan, terms, 0))}",
            f"{carry} = {combined(scan, carry, whole)}",
        ):
            scope.add(printer.linked(statement), printer.origin(scan))

    return emit


def _loop(kernel: Kernel, *masks: str, lanes: str) -> Callable[[Scope, bool], list[str]]:
    """Every pass runs the way of the scans. Within a block the index always rises."""
    block = "blocks - 1 - block" if kernel.find("scan")[0].detail[2] else "block"
    lines = [f"col = tl.cast({block}, tl.int64) * BLOCK + {lanes}", *masks]
    return lambda scope, _: ["for block in range(blocks):", *indented(lines + scope.lines)]


def _looped_rows(kernel: Kernel, context: Context) -> Printed:
    skeleton = row_skeleton(kernel, context, False, [None, "inside"])
    skeleton.begin(
        "cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple",
        "row = tl.program_id(0).to(tl.int64)",
        "blocks = (cols - 1) // BLOCK + 1",
    )
    skeleton.printer.scan = _carrying(skeleton, "[]")
    loop = _loop(kernel, "inside = col < cols", lanes="tl.arange(0, BLOCK)")
    passes = in_passes(emit_loops(skeleton, exponential_sums(kernel), loop, accumulator=None))
    summary = f"One program scans a row, block by block, {passes}."
    return skeleton.finish("scan_long_rows", "plan_scan_long_rows", summary, "BLOCK", "ALIGN")


def _looped_columns(kernel: Kernel, context: Context) -> Printed:
    skeleton = row_skeleton(kernel, context, True, ["(row < rows)", "in_cols"])
    skeleton.printer.whole_mask = "inside"
    skeleton.begin(
        "row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]",
        "blocks = (cols - 1) // BLOCK + 1",
    )
    skeleton.printer.scan = _carrying(skeleton, "[1, ROWS]")
    masks = "in_cols = col < cols", "inside = (row < rows) & in_cols"
    loop = _loop(kernel, *masks, lanes="tl.arange(0, BLOCK)[:, None]")
    passes = in_passes(emit_loops(skeleton, {}, loop, accumulator="[BLOCK, ROWS]"))
    summary = f"Scans ROWS columns, {passes}. {DOWN_COLUMNS}"
    return skeleton.finish("scan_long_columns", "plan_scan_long_columns", summary, "ROWS", "BLOCK")
