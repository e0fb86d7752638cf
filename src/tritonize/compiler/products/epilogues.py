"""Move the kernel that reads a product into the product's own, while the tile is in registers."""

import dataclasses
from typing import Any

import sympy

from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Buffer, Expr, Lookup, cast, load, reduce, walk, working
from tritonize.compiler.plan import Kernel, Store
from tritonize.compiler.products.factors import named
from tritonize.compiler.splitting import takes_one_pass
from tritonize.graph.nodes import Graph
from tritonize.graph.sizes import Axis, Div, Size, axes_in, new_axis, product, same
from tritonize.runtime.products import PARTIAL_COLS, PARTIAL_ROWS, WIDEST_TILE


def fused(host: Kernel, guest: Kernel, graph: Graph) -> list[Kernel]:
    """The product with the guest in it, then any kernel that finishes the guest's reductions.

    Empty if the guest reads the product anywhere but at its own place.
    """
    tiling = host.tiling
    assert tiling is not None
    if guest.tiling or guest.find("scan") or not (places := _places(host, guest)):
        return []
    across = set().union(*(axes_in(places[axis]) for axis in guest.inner))
    width = product(axis.size for axis in tiling.cols)
    is_free = tiling.reduces is None
    if not guest.inner:
        moved = _moved(host, guest, places, ())
    elif across == set(tiling.cols) and graph.example(width) <= WIDEST_TILE:
        moved = _moved(host, guest, places, tiling.cols)
        if not moved or not (is_free or tiling.reduces == "whole rows"):
            return []
        if not width.is_Integer:
            graph.assume(width <= WIDEST_TILE)
        tiling = dataclasses.replace(tiling, reduces="whole rows")
    elif is_free and takes_one_pass(guest):
        return _in_parts(host, guest, places, across, graph)
    else:
        return []
    return [_joined(host, moved, moved.stores, tiling=tiling)] if moved else []


def _places(host: Kernel, guest: Kernel) -> dict[Axis, Size] | None:
    """Each axis of the guest in the host's, by a load that runs along them all."""
    stored = {store.buffer: store for store in host.stores}
    axes = {*guest.outer, *guest.inner}
    for buffer, index in (each.detail for each in guest.find("load")):
        if buffer not in stored:
            continue
        pairs = [(p, k) for k, p in enumerate(index) if buffer.shape[k] != 1]
        if len(pairs) == len(axes) and all(
            place in axes and not isinstance(place, Lookup) and same(place.size, buffer.shape[k])
            for place, k in pairs
        ):
            places = {place: stored[buffer].index[k] for place, k in pairs}
            if len(places) == len(axes):
                return places
    return None


def _moved(
    host: Kernel, guest: Kernel, places: dict[Axis, Size], over: tuple[Axis, ...]
) -> Kernel | None:
    """The guest on the host's axes, taking what the host stores from registers."""
    moved = guest.rewritten(places, over=lambda axes: over)
    stored, forwarded = {store.buffer: store for store in host.stores}, {}
    for each in moved.find("load"):
        buffer, index = each.detail
        if store := stored.get(buffer):
            if not all(map(same, store.index, index)):
                return None
            forwarded[each] = cast(store.value, buffer.dtype)
            forwarded[cast(each, working(buffer.dtype))] = store.value
    return moved.rewritten({}, forwarded)


def _joined(host: Kernel, guest: Kernel, stores: tuple[Store, ...], **changes: Any) -> Kernel:
    labels = guest.labels | host.labels
    return dataclasses.replace(host, stores=host.stores + stores, labels=labels, **changes)


def _in_parts(
    host: Kernel, guest: Kernel, places: dict[Axis, Size], across: set[Axis], graph: Graph
) -> list[Kernel]:
    """Each tile reduces along one of its sides, and a second kernel combines the tiles."""
    tiling = host.tiling
    assert tiling is not None
    if across >= set(tiling.rows):
        side, along, length = "rows", tiling.rows, PARTIAL_ROWS
    elif tiling.cols and across >= set(tiling.cols):
        side, along, length = "cols", tiling.cols, PARTIAL_COLS
    else:
        return []
    reductions = guest.find("reduce")
    # The second kernel must not need the product, which is then no longer stored.
    later = walk((store.value for store in guest.stores), stop=lambda e: e.op == "reduce")
    if any(each.op == "load" and each.detail[0] in host.writes() for each in later):
        return []
    terms = tuple(dataclasses.replace(guest.stores[0], value=each) for each in reductions)
    if not (moved := _moved(host, dataclasses.replace(guest, stores=terms), places, along)):
        return []

    tiles = Div(product(axis.size for axis in along) + length - 1, length)
    count = named(graph, "tiles", sympy.sympify(tiles))
    rest = tuple(axis for axis in tiling.axes if axis in across and axis not in along)
    # Even a single tile has an axis, since that is what the second kernel reduces.
    part = new_axis(2)
    part.size = count
    index = (*guest.outer, *rest, part)
    shape, order = tuple(axis.size for axis in index), tuple(range(len(index)))
    stores, combined = [], dict[Expr, Expr]()
    for reduction, term in zip(reductions, moved.stores, strict=True):
        kind, label = reduction.detail[0], guest.labels.get(reduction, Label())
        name = graph.names.fresh(f"partial_{label.name or kind}")
        buffer = Buffer(name, shape, reduction.dtype, order)
        at = tuple(places.get(axis, axis) for axis in index)
        stores.append(Store(buffer, at, term.value, label.origin))
        kind = "sum" if kind == "count" else kind
        combined[reduction] = reduce(kind, load(buffer, index), (*rest, part))
    tiling = dataclasses.replace(tiling, reduces=side)
    return [
        _joined(host, moved, tuple(stores), tiling=tiling, split=part),
        guest.rewritten({}, combined, inner=(*rest, part)),
    ]
