"""Elementwise work on pairs of neighbours, such as the even and odd lanes of a rotary embedding.

Loads with a step of 2 are scalar. Here a whole stretch is loaded, and split in registers.
"""

import dataclasses

import sympy

from tritonize.compiler.arrays import Index
from tritonize.compiler.emit.frame import Group
from tritonize.compiler.emit.lanes import LaneSkeleton
from tritonize.compiler.emit.skeleton import Context, Printed
from tritonize.compiler.expr import (
    Buffer,
    Expr,
    axes_of,
    cast,
    conjuncts,
    every,
    load,
    lookups_in,
    position,
    working,
)
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import Axis, Div, Mod, new_axis, product

# Fewer pairs than this in a row do not fill a wide load.
_LEAST_PAIRS = 4


def print_interleaved(kernel: Kernel, context: Context) -> Printed | None:
    """None unless every access along a row is of whole pairs, or of one number a pair."""
    if (both := _both_lanes(kernel)) is None:
        return None
    pair = both.outer[-1]
    if len(both.outer) < 2 or context.graph.example(pair.size) < _LEAST_PAIRS:
        return None
    lane = new_axis(2 * pair.size)
    loads = [each for each in both.find("load") if pair in each.axes]
    if not all(_fits(each, pair) for each in loads):
        return None
    evens = both.stores[: len(kernel.stores)]
    if any(x.buffer.strided or _place(x.buffer, x.index, pair) != 2 * pair for x in evens):
        return None
    return _printed(both.rewritten({}, {x: _bounded(x, pair) for x in loads}), lane, context)


def _both_lanes(kernel: Kernel) -> Kernel | None:
    """A kernel over pairs: the stores of the even lanes, then those of the odd ones."""
    if len(kernel.outer) < 2 or kernel.find("random"):
        return None
    *outer, last = kernel.outer
    lanes: list[dict] = [{last: sympy.S.Zero}, {last: sympy.S.One}]
    if last.size != 2:
        sizes = [x.detail for x in kernel.find("size")]
        sizes += [place for _, index in kernel.accesses() for place in index]
        divisions = [x for size in sizes for x in size.atoms(Div, Mod) if x.args[0].has(last)]
        if not divisions or not all(
            x.args[1] == 2 and (x.args[0] - last).is_Integer for x in divisions
        ):
            return None
        outer.append(pair := new_axis(Div(last.size + 1, 2)))
        for lane in lanes:
            # By themselves they would not fold where a lane lies before the start, and is masked.
            for division in divisions:
                whole, rest = divmod(int(division.args[0].xreplace({last: lane[last]})), 2)
                lane[division] = pair + whole if isinstance(division, Div) else sympy.Integer(rest)
            lane[last] += 2 * pair
    even, odd = map(kernel.rewritten, lanes)
    stores, labels = even.stores + odd.stores, odd.labels | even.labels
    return dataclasses.replace(kernel, outer=tuple(outer), stores=stores, labels=labels)


def _is_paired(buffer: Buffer, index: Index, pair: Axis) -> bool:
    """Whether it has a last dimension of 2, with the pairs side by side in memory."""
    is_dense = not buffer.strided and (buffer.order or ())[-2:] == (len(index) - 2, len(index) - 1)
    return is_dense and buffer.shape[-1] == 2 and index[-2] == pair and index[-1] in (0, 1)


def _place(buffer: Buffer, index: Index, pair: Axis) -> sympy.Expr | None:
    """Where an element lies along its row."""
    if _is_paired(buffer, index, pair):
        return None if pair in axes_of(index[:-2]) else 2 * pair + index[-1]
    return None if not index or pair in axes_of(index[:-1]) else index[-1]


def _fits(element: Expr, pair: Axis) -> bool:
    """Whether a load is of a lane or of a pair's own number, and `_bounded` keeps it in bounds."""
    buffer, index = element.detail
    return (
        _place(buffer, index, pair) in [pair, 2 * pair, 2 * pair + 1]
        and element.axes == axes_of(index)
        and not lookups_in(index)
        and not any(each.axes > {pair} for each in conjuncts(element.args[0]))
    )


def _bounded(element: Expr, pair: Axis) -> Expr:
    """The same load, masked along the row only by its end. That mask allows wide loads."""
    buffer, index = element.detail
    others = [each for each in conjuncts(element.args[0]) if pair not in each.axes]
    if _is_paired(buffer, index, pair):
        return load(buffer, index, every([*others, position(pair) < position(buffer.shape[-2])]))
    return load(buffer, index, every([*others, position(index[-1]) < position(buffer.shape[-1])]))


def _stretch(buffer: Buffer, index: Index, pair: Axis, lane: Axis) -> tuple[Index, Expr]:
    """The index of both lanes at once, and whether it lies within the row."""
    if _is_paired(buffer, index, pair):
        return (*index[:-2], sympy.S.Zero, lane), position(lane) < position(2 * buffer.shape[-2])
    return (*index[:-1], lane), position(lane) < position(buffer.shape[-1])


def _printed(kernel: Kernel, lane: Axis, context: Context) -> Printed:
    *others, pair = kernel.outer
    count = 1
    while count < len(others) and context.graph.example(_count(others[-count:])) < 32:
        count += 1
    groups = [
        Group("batch", tuple(others[:-count])),
        Group("row", tuple(others[-count:]), "(row < rows)"),
        Group("col", (pair,), "(col < cols)"),
        Group("lane", (lane,), "(lane < 2 * cols)"),
    ]
    extents = {
        "batches": _count(others[:-count]),
        "rows": _count(others[-count:]),
        "cols": pair.size,
    }
    skeleton = LaneSkeleton(kernel, context, groups, extents, own="lane each")
    printer, body = skeleton.printer, skeleton.body
    width = min(store.buffer.dtype.itemsize for store in kernel.stores)
    skeleton.begin(
        "tile = tl.program_id(0)",
        "across = (cols - 1) // BLOCK + 1",
        "down = (rows - 1) // ROWS + 1",
        "batch = (tile // across // down).to(tl.int64)",
        "row = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]",
        "first = (tile % across).to(tl.int64) * BLOCK",
        "col = first + tl.arange(0, BLOCK)[None, :]",
        f"each: tl.constexpr = min(BLOCK, {max(8 // width, 1)})"
        "  # a wide load's pairs, so that no value changes threads",
        "col = tl.max_contiguous(tl.multiple_of(col, [1, each]), [1, each])",
        "lane = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]",
    )
    for element in kernel.find("load"):
        buffer, index = element.detail
        if pair not in element.axes or (place := _place(buffer, index, pair)) == pair:
            continue
        at, inside = _stretch(buffer, index, pair, lane)
        mask = every([*(x for x in conjuncts(element.args[0]) if pair not in x.axes), inside])
        whole = cast(load(buffer, at, mask), working(buffer.dtype))
        names = [printer.name((whole, x), f"{buffer.name}_{x}") for x in ("even", "odd")]
        if not body.lookup(whole):
            printer.prepare([whole], body)
            text = printer.text(whole, body)
            body.add(f"{', '.join(names)} = tl.split({text}.reshape({text}.shape[0], BLOCK, 2))")
        body.known[cast(element, whole.dtype)] = names[place != 2 * pair]

    printer.prepare([store.value for store in kernel.stores], body)
    half = len(kernel.stores) // 2
    for even, odd in zip(kernel.stores[:half], kernel.stores[half:], strict=True):
        at, inside = _stretch(even.buffer, even.index, pair, lane)
        lanes = [
            f"tl.broadcast_to({printer.typed(x.value, body)}, ROWS, BLOCK)" for x in (even, odd)
        ]
        masks = printer.mask(axes_of(at)) + [printer.typed(x, body) for x in conjuncts(inside)]
        body.add(
            f"tl.store({printer.address(even.buffer, at, body)}, "
            f"tl.interleave({', '.join(lanes)}), mask={' & '.join(masks)})",
            even.origin,
        )
    summary = "One program a tile of BLOCK pairs of neighbours a row."
    return skeleton.finish("pairs", "plan_pairs", summary, "ROWS", "BLOCK")


def _count(axes: list[Axis]) -> sympy.Expr:
    return sympy.sympify(product(axis.size for axis in axes))
