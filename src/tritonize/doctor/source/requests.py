"""Judge one load or store as the hardware does: a warp's request at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritonize.doctor.source.lowered import Operation
from tritonize.doctor.source.tracing import Site, distinct
from tritonize.targets import LINE_BYTES, SECTOR_BYTES

Tile = tuple[np.ndarray, np.ndarray]
"""Addresses, and their mask."""

_WIDEST = 16
_PICTURE = (16, 32)


@dataclass(frozen=True)
class Requests:
    """Each for one distinct byte of a tile."""

    count: float
    sector_bytes: float
    used: float
    lines: float


def operations_of(sites: Sequence[Site], operations: Sequence[Operation]) -> dict[Site, Operation]:
    """A site has none if the compiler merged it with another, or found no use for it."""
    found: dict[Site, Operation] = {}
    for operation in operations:
        alike = [
            site
            for site in sites
            if site.kind == operation.kind
            and site.place.start[0] <= operation.position[0] <= site.place.end[0]
            and (operation.bulk or math.prod(site.shape) == math.prod(operation.shape))
        ]
        around = [s for s in alike if s.place.start <= operation.position < s.place.end]
        # Of nested calls, the innermost starts last.
        inner = max((site.place.start for site in around), default=None)
        for site in [site for site in around if site.place.start == inner] or alike:
            if site not in found or around:
                found[site] = operation
    return found


def requests_of(tiles: Sequence[Tile], itemsize: int, operation: Operation | None) -> Requests:
    """With no known layout, each tile is taken to be moved as well as it can be."""
    layout = operation.requests(itemsize) if operation else None
    total = np.zeros(5)
    for addresses, mask in tiles:
        active = np.where(mask, addresses, -1).reshape(1, -1)
        rows = np.sort(active if layout is None else active[0][layout], axis=1)
        count = 0 if layout is None else np.count_nonzero(rows[:, -1] >= 0)
        used, sectors = _count(rows) * itemsize, _count(rows // SECTOR_BYTES)
        lines = (
            sectors * SECTOR_BYTES / LINE_BYTES if layout is None else _count(rows // LINE_BYTES)
        )
        total += np.array(
            [count, sectors * SECTOR_BYTES, used, lines, _count(np.sort(active)) * itemsize]
        )
    return Requests(*(total[:4] / total[4]).tolist())


def _count(rows: np.ndarray) -> int:
    """The distinct values of each sorted row, without the masked, added up."""
    return int(np.count_nonzero(np.diff(rows, axis=1, prepend=-1)))


def stride_of(tile: Tile) -> int | None:
    gaps = np.diff(distinct(np.sort(tile[0][tile[1]])))
    return int(np.sort(gaps)[(gaps.size - 1) // 2]) if gaps.size else None


def possible_bits(tile: Tile, itemsize: int, threads: int) -> int:
    """Bounded by the runs of adjacent addresses, and by a thread's part of the tile."""
    active = distinct(np.sort(tile[0][tile[1]]))
    run = active.size // (1 + np.count_nonzero(np.diff(active) != itemsize))
    most = max(min(int(run), tile[0].size // threads, _WIDEST // itemsize), 1)
    return 8 * itemsize << (most.bit_length() - 1)


def picture(tile: Tile) -> list[list[int | None]]:
    """A corner of the tile, in bytes from its lowest address. One long axis is folded into rows."""
    addresses, mask = (np.atleast_1d(np.squeeze(part)) for part in tile)
    width = min(addresses.size, _PICTURE[1]) if addresses.ndim == 1 else addresses.shape[-1]
    addresses, mask = addresses.reshape(-1, width), mask.reshape(-1, width)
    top = int(np.argmax(mask.any(axis=1)))
    left = int(np.argmax(mask[top])) // _PICTURE[1] * _PICTURE[1]
    corner = np.s_[top : top + _PICTURE[0], left : left + _PICTURE[1]]
    addresses, mask = addresses[corner], mask[corner]
    return np.ma.array(addresses - addresses[mask].min(), mask=~mask).tolist()
