"""Sum down the columns in the kernel that goes along the rows, so that both read memory once.

A norm's backward pass is the usual case: the gradient of x takes sums along each row, and that of
the weight sums down each column. A program takes many rows and stores its own column sums. A small
kernel then adds those in a fixed order.
"""

import dataclasses

import sympy

from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Buffer, Expr, load, reduce
from tritonize.compiler.kernels import forwarding, matched, merged, onto
from tritonize.compiler.plan import Kernel, Plan, Step, Store
from tritonize.compiler.splitting import is_starved, takes_one_pass
from tritonize.compiler.traffic import bulk_accesses, reads_windows, reduces_columns
from tritonize.graph.nodes import Graph
from tritonize.graph.sizes import Div, new_axis

# Two for each multiprocessor of an H100, or four of half the size for narrow rows. More would only
# add partial sums.
_MOST_PROGRAMS, _NARROW_ROW = 264, 2048
_LEAST_ROWS_EACH = 4
# Below this, one small kernel sums the columns, and they come from the cache.
_LEAST_ROWS, _LEAST_COLS = 256, 32
# Each sum takes a register for every element that a thread holds.
_MOST_SUMS = 3
# A wider row takes 16 warps, whose registers hold only this many sums and loaded rows.
_WIDE_ROW, _MOST_HELD = 4096, 4
# A program takes about this many elements of a long row.
_LONG_ROW = 8192


def join_column_sums(plan: Plan) -> None:
    for columns in [step for step in plan.kernels() if _sums_columns(step, plan.graph)]:
        at = plan.steps.index(columns)
        for k in sorted(_reach(plan.steps, at), key=lambda k: abs(k - at)):
            if parts := _joined(plan.steps[k], columns, plan.graph):
                plan.steps[k : k + 1] = parts
                plan.steps.remove(columns)
                _merge_combining(plan.steps, parts[1])
                break


def _merge_combining(steps: list[Step], kernel: Kernel) -> None:
    """One kernel adds up all the partial sums of a sweep."""
    at = steps.index(kernel)
    for other in steps[at + 1 : at + 2]:
        is_twin = isinstance(other, Kernel) and other.combines and other.inner == kernel.inner
        if (
            isinstance(other, Kernel)
            and is_twin
            and (both := merged(kernel, other, are_small=True))
        ):
            steps[at : at + 2] = [both]


def _sums_columns(kernel: Kernel, graph: Graph) -> bool:
    return (
        bool(kernel.inner and kernel.outer)
        and _is_plain(kernel, graph)
        and takes_one_pass(kernel)
        and reduces_columns(kernel)
        and all(each.detail[0] == "sum" for each in kernel.find("reduce"))
        and graph.example(kernel.cols) >= _LEAST_ROWS
        and graph.example(kernel.rows) >= _LEAST_COLS
    )


def _is_plain(kernel: Kernel, graph: Graph) -> bool:
    """Whether it may be given another schedule."""
    is_special = kernel.tiling or kernel.find("scan") or kernel.find("random")
    writes_input = any(store.buffer.strided for store in kernel.stores)
    is_known = not (kernel.rows * kernel.cols).free_symbols & graph.unknown
    return is_known and not (is_special or writes_input or reads_windows(kernel))


def _reach(steps: list[Step], at: int) -> list[int]:
    """The steps that the one at `at` could run with."""
    found, reads, writes = [], steps[at].reads(), steps[at].writes()
    for k in reversed(range(at)):
        found.append(k)
        if steps[k].writes() & reads:
            break
    for k in range(at + 1, len(steps)):
        if steps[k].reads() & writes:
            break
        found.append(k)
    return [k for k in found if reads & (steps[k].reads() | steps[k].writes())]


def _joined(host: Step, columns: Kernel, graph: Graph) -> list[Kernel] | None:
    if not isinstance(host, Kernel) or not _is_plain(host, graph):
        return None
    if not host.inner:
        if graph.example(columns.rows) > _LONG_ROW:
            return None  # Sums that are kept in memory cost as much as reading it again.
        count = len(columns.outer)
        host = dataclasses.replace(host, outer=host.outer[:-count], inner=host.outer[-count:])
    elif not host.shares and is_starved(host, graph):
        return None
    sums = columns.find("reduce")
    shared = {b for b, _ in bulk_accesses(host)} & {b for b, _ in bulk_accesses(columns)}
    if not (shared and host.outer) or len(sums) + len(host.column_sums) > _MOST_SUMS:
        return None
    held = {b for each in (host, columns) for b, _ in bulk_accesses(each)} - host.writes()
    is_wide = _WIDE_ROW < graph.example(host.cols) <= _LONG_ROW
    if is_wide and len(held) + len(sums) + len(host.column_sums) > _MOST_HELD:
        return None
    across, down = matched(columns.outer, host.inner), onto(columns.inner, host.outer)
    if across is None or down is None or reduces_columns(host):
        return None

    terms = tuple(dataclasses.replace(columns.stores[0], value=each) for each in sums)
    moved = dataclasses.replace(columns, stores=terms)
    summed = forwarding(host, moved.rewritten(across | down, over=lambda axes: host.outer))
    if summed is None:
        return None
    most = _MOST_PROGRAMS * (2 if graph.example(host.cols) <= _NARROW_ROW else 1)
    enough = sympy.Min(Div(host.rows + _LEAST_ROWS_EACH - 1, _LEAST_ROWS_EACH), most)
    share = host.shares or new_axis(graph.computed("splits", enough))
    stores, combined = [], dict[Expr, Expr]()
    for each, store in zip(sums, summed.stores, strict=True):
        whole = next((x.buffer.name for x in columns.stores if x.value is each), None)
        label = columns.labels.get(each, Label())
        name = graph.names.fresh(f"partial_{whole or label.name or 'sum'}")
        shape = tuple(axis.size for axis in (share, *host.inner))
        buffer = Buffer(name, shape, each.dtype, tuple(range(len(shape))))
        stores.append(Store(buffer, (share, *host.inner), store.value, label.origin))
        own = {theirs: axis for axis, theirs in across.items()}
        combined[each] = reduce("sum", load(buffer, (share, *map(own.get, host.inner))), (share,))
    labels = summed.labels | host.labels
    return [
        dataclasses.replace(host, stores=(*host.stores, *stores), labels=labels, shares=share),
        columns.rewritten({}, combined, inner=(share,), combines=True),
    ]


def by_rows(step: Step, graph: Graph) -> Step:
    """Elementwise work on long rows that each have numbers of their own, as a loop along each.

    Those numbers are then worked out once a row, and rows of any length get wide loads, since the
    loop peels off their unaligned ends. The gradient of a loss over a vocabulary is such work.
    """
    if not isinstance(step, Kernel) or step.inner or len(step.outer) < 2:
        return step
    rows = dataclasses.replace(step, outer=step.outer[:-1], inner=step.outer[-1:])
    is_long = graph.example(rows.cols) > _LONG_ROW
    has_own = any(each.axes == {*rows.outer} for each in step.find("load"))
    fits = is_long and has_own and _is_plain(step, graph) and not reduces_columns(rows)
    if not fits:
        return step
    count = graph.computed("splits", sympy.Max(Div(rows.cols, _LONG_ROW), 1))
    return dataclasses.replace(rows, split=new_axis(count))
