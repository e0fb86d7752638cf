"""Move the kernel that reads a product into the product's own, while the tile is in registers."""

import dataclasses
import itertools
from typing import Any

import sympy

from tritonize.compiler.expr import Lookup, cast, lookups_in, walk, working
from tritonize.compiler.plan import Kernel, Store, Tiling
from tritonize.compiler.products.factors import named
from tritonize.compiler.splitting import can_split, partial_results
from tritonize.graph.nodes import Graph, Value
from tritonize.graph.sizes import Axis, Div, Size, axes_in, new_axis, product, same

_WIDEST_TILE = 128
# A partial result covers one tile, so that side cannot be tuned. By whether it is a stencil's:
_PART_OF_ROWS = {False: 128, True: 512}
_PART_OF_COLS = 64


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
    if any(map(_is_piece, places.values())):
        return _in_parts(host, guest, places, across, graph) if is_free and can_split(guest) else []
    if not guest.inner:
        moved = _moved(host, guest, places, ())
    elif across == set(tiling.cols) and _stays_narrow(width, tiling, graph):
        moved = _moved(host, guest, places, tiling.cols)
        if not moved or not (is_free or tiling.reduces == "whole rows"):
            return []
        if not width.is_Integer:
            graph.assume(width <= _WIDEST_TILE)
        tiling = dataclasses.replace(tiling, reduces="whole rows")
    elif is_free and can_split(guest):
        return _in_parts(host, guest, places, across, graph)
    else:
        return []
    return [_joined(host, moved, moved.stores, tiling=tiling)] if moved else []


def _stays_narrow(width: Size, tiling: Tiling, graph: Graph) -> bool:
    """Whether it is a layer's width that fits a tile. An argument's size may be a length."""
    of_arguments = {
        symbol
        for item in graph.inputs
        if isinstance(item.value, Value)
        and not item.path.startswith(("self.", "self[", "getattr("))
        for size in item.value.shape
        for symbol in size.free_symbols
    }
    is_fixed = tiling.is_convolution or not width.free_symbols & of_arguments
    return is_fixed and graph.example(width) <= _WIDEST_TILE


def _places(host: Kernel, guest: Kernel) -> dict[Axis, Size] | None:
    """Each axis of the guest in the host's, by a load that runs along them all."""
    stored = {store.buffer: store for store in host.stores}
    axes = {*guest.outer, *guest.inner}
    for buffer, index in (each.detail for each in guest.find("load")):
        if buffer not in stored:
            continue
        dims = zip(index, buffer.shape, stored[buffer].index, strict=True)
        solved = [_solved(place, size, own) for place, size, own in dims if size != 1]
        places = {axis: place for each in solved for axis, place in each.items()}
        if all(solved) and places.keys() == axes and sum(map(len, solved)) == len(axes):
            return places
    return None


def _solved(place: Size, size: Size, own: Size) -> dict[Axis, Size]:
    """The one or two axes that take `place` through a whole dimension, in terms of `own`."""
    if isinstance(place, Axis):
        return {place: own} if not isinstance(place, Lookup) and same(place.size, size) else {}
    for high, low in itertools.permutations(axes_in(place), 2):
        is_whole = same(place, high * low.size + low) and same(high.size * low.size, size)
        if is_whole and not lookups_in([place]) and (group := Div(own, low.size)).has(Div):
            return {high: group, low: own - group * low.size}
    return {}


def _is_piece(place: Size) -> bool:
    """Whether it is a group of channels, or a channel within its group."""
    return any(axes_in(division) for division in place.atoms(Div))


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
        side, along, length = (
            "rows",
            tiling.rows,
            _PART_OF_ROWS[host.find("dot")[0].detail[0] == "stencil"],
        )
    elif tiling.cols and across >= set(tiling.cols) and not across & tiling.bounds.axes:
        # A row beyond the bounds stores nothing, so the second kernel must not reduce over it.
        side, along, length = "cols", tiling.cols, _PART_OF_COLS
    else:
        return []
    pieces = tuple(axis for axis, place in places.items() if _is_piece(place))
    divided = set().union(*(axes_in(places[axis]) for axis in pieces))
    if divided & set(along):
        return []
    # The second kernel must not need the product, which is then no longer stored.
    later = walk((store.value for store in guest.stores), stop=lambda e: e.op == "reduce")
    if any(each.op == "load" and each.detail[0] in host.writes() for each in later):
        return []
    if not _moved(host, guest, places, along):
        return []

    tiles = Div(product(axis.size for axis in along) + length - 1, length)
    count = named(graph, "tiles", sympy.sympify(tiles))
    rest = tuple(axis for axis in guest.inner if axis in pieces)
    rest += tuple(axis for axis in tiling.axes if axis in across - divided and axis not in along)
    # Even a single tile has an axis, since that is what the second kernel reduces.
    part = new_axis(2)
    part.size = count
    index = (*guest.outer, *rest, part)
    stores, combined = partial_results(guest, graph, index, (*rest, part))
    moved = _moved(host, dataclasses.replace(guest, stores=stores), places, along)
    assert moved is not None
    tiling = dataclasses.replace(tiling, reduces=side, part=length)
    return [
        _joined(host, moved, moved.stores, tiling=tiling, split=part),
        guest.rewritten({}, combined, inner=(*rest, part)),
    ]
