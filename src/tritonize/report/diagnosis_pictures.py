"""The geometry of the doctor's simple pictures, which the page draws itself."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tritonize.records.diagnosis import Access, KernelSummary, Lane
from tritonize.targets import LINE_BYTES, SECTOR_BYTES

MAX_LINES = 16
_COLOURS = (
    *("#2f81f7", "#e08a1e", "#16a085", "#a371f7", "#db61a2", "#7f9a1f"),
    *("#22a7c8", "#e5604d", "#b5651d", "#d4b106", "#5b6ea8", "#b48ea0"),
)


@dataclass(frozen=True)
class CacheLine:
    """128 bytes of memory that a tile touches."""

    address: int
    after_gap: bool
    sectors: frozenset[int]
    """Those of its four that must move."""
    runs: list[tuple[int, int, bool]]
    """The used bytes: where they start, how many, and whether the tile's first row uses them."""


def cache_lines(access: Access) -> list[CacheLine]:
    """In the order of their addresses."""
    used: dict[int, dict[int, bool]] = defaultdict(dict)
    for index, row in enumerate(access.offsets):
        for offset in (offset for offset in row if offset is not None):
            for byte in range(offset, offset + min(access.itemsize, LINE_BYTES)):
                used[byte // LINE_BYTES].setdefault(byte % LINE_BYTES, index == 0)
    lowest = min(used, default=0)
    return [
        CacheLine(
            address=line * LINE_BYTES,
            after_gap=line - 1 not in used and line != lowest,
            sectors=frozenset(byte // SECTOR_BYTES for byte in used[line]),
            runs=_runs(used[line]),
        )
        for line in sorted(used)
    ]


def _runs(used: dict[int, bool]) -> list[tuple[int, int, bool]]:
    """None crosses from one sector into the next."""
    runs = []
    groups = itertools.groupby(range(LINE_BYTES), lambda at: (used.get(at), at // SECTOR_BYTES))
    for (first, _), same in groups:
        if first is not None:
            places = list(same)
            runs.append((places[0], len(places), first))
    return runs


def outline(lane: Lane) -> str:
    """An SVG path in a box that is one unit high, and one unit wide for each step."""
    steps, end = [], 0
    for height, same in itertools.groupby(round(min(max(share, 0), 1), 2) for share in lane.busy):
        end += len(list(same))
        steps.append(f"V{1 - height:.2f}H{end}")
    return f"M0 1{''.join(steps)}V1Z"


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), itertools.cycle(_COLOURS)))


def lane_colour(lane: Lane, colours: dict[str, str]) -> str:
    """That of the part of the breakdown which it shows, as "GPU kernels" shows "kernels"."""
    name = lane.name.lower()
    return next((c for part, c in colours.items() if name.endswith(part.lower())), "#8c959f")


def extent(value: float, whole: float) -> str:
    """As a width in CSS."""
    return f"{100 * min(max(value / whole, 0), 1) if whole > 0 else 0:.2f}%"


def largest(values: Sequence[float | None]) -> float:
    return max((value for value in values if value is not None), default=0)


@dataclass(frozen=True)
class Point:
    """A kernel on the roofline."""

    number: int
    name: str
    faulted: bool
    estimated: bool
    intensity: float
    rate: float
    peak: float | None
    bandwidth: float | None


def point_of(kernel: KernelSummary, number: int, faulted: bool) -> Point | str:
    """Or why there is none: a logarithmic axis has no place for 0."""
    needed = {
        "FLOPs": kernel.flops,
        "DRAM traffic": kernel.traffic_bytes.get("DRAM"),
        "time": kernel.time_us,
    }
    if missing := [name for name, value in needed.items() if value is None]:
        return f"{' and '.join(missing)} not measured"
    if nil := [name for name, value in needed.items() if not _plottable(value)]:
        return f"no {' and no '.join(nil)}"
    flops, moved, time_us = (value or 0 for value in needed.values())
    rate = flops * max(kernel.launches, 1) / time_us * 1e6
    peaks = kernel.peak_flops_per_second, kernel.peak_dram_bytes_per_second
    return Point(
        number, kernel.name, faulted, kernel.estimated, flops / moved, rate, *map(_plottable, peaks)
    )


def _plottable(value: float | None) -> float | None:
    return value if value is not None and 1e-9 < value < 1e30 else None
