"""Search for the configuration that fits with the fewest changes."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tritonize.compat.triton_capture import constexpr_names
from tritonize.launches.capture import Captured
from tritonize.port import sources
from tritonize.port.building import Builder, Built

MOST_COMPILATIONS = 24
_MENDABLE = ("shared memory", "tensor memory", "threads", "registers", "grid size")
_SMALLEST_BLOCK = 16
_TILE_NAME = re.compile(r"block|tile|^b[mnk]$", re.IGNORECASE)
_WHOLE_NAME = re.compile(r"head|dmodel|_d$|dim$", re.IGNORECASE)

Changes = dict[str, int]


@dataclass(frozen=True)
class Found:
    built: Built
    changes: Changes
    grid_is_stale: bool
    """The launcher worked out its grid from a size that has changed."""


def can_search(built: Built) -> bool:
    return bool(built.options) and all(misfit.kind in _MENDABLE for misfit in built.misfits)


def excess(built: Built) -> float:
    """How far it is from fitting: the product of the factors by which it passes each limit."""
    return math.prod(m.needed / m.limit if m.needed and m.limit else 1e3 for m in built.misfits)


def search(start: Built, builder: Builder) -> tuple[Found | None, int]:
    """What was found, and how many configurations were tried.

    Each round tries every single change, the mildest first. If none fits, the next round starts
    from the one that came closest.
    """
    blocks, tiles = (
        _block_sizes(start.captured),
        sources.program_tiles(start.captured.launch.kernel),
    )
    current, tried = start, 0
    changes: Changes = {}
    while tried < MOST_COMPILATIONS:
        moves = [changes | move for move in _moves(current, blocks)][: MOST_COMPILATIONS - tried]
        closer = []
        for first in range(0, len(moves), builder.pool.width):
            batch = list(_changed(start.captured, moves[first : first + builder.pool.width]))
            tried += len(batch)
            results = builder.build([captured for _, captured in batch])
            for (move, _), built in zip(batch, results, strict=True):
                if not built.misfits:
                    stale = not callable(start.captured.call.grid) and bool(tiles & move.keys())
                    return Found(built, move, stale), tried
                if can_search(built) and excess(built) <= excess(current):
                    closer.append((move, built))
        if not closer:
            break
        changes, current = min(closer, key=lambda pair: excess(pair[1]))
    return None, tried


def _changed(captured: Captured, moves: list[Changes]) -> Iterator[tuple[Changes, Captured]]:
    for move in moves:
        # The file's heuristics, hook or grid function may refuse the new settings.
        with contextlib.suppress(Exception):
            yield move, captured.changed(move)


def _block_sizes(captured: Captured) -> list[str]:
    """The sizes that can change without changing the result, those of loops first.

    A block that must cover a whole row or head is none of them: no loop or program steps by it.
    """
    kernel, arguments = captured.launch.kernel, captured.launch.arguments
    steps, tiles = sources.loop_steps(kernel), sources.program_tiles(kernel)
    shapes, tuned = sources.extents(kernel), captured.origin.tuned
    names = [
        name
        for name in constexpr_names(kernel)
        if type(arguments[name]) is int
        and arguments[name].bit_count() == 1
        and (name in shapes or _TILE_NAME.search(name))
        and (name in tuned or name in steps or _is_tile(name, tiles))
    ]
    return sorted(names, key=lambda name: (name in tiles, -arguments[name]))


def _is_tile(name: str, tiles: set[str]) -> bool:
    # In `row * COLUMNS`, the factor is a stride.
    return name in tiles and bool(_TILE_NAME.search(name)) and not _WHOLE_NAME.search(name)


def _moves(built: Built, blocks: list[str]) -> Iterator[Changes]:
    launch, kinds = built.captured.launch, {misfit.kind: misfit for misfit in built.misfits}
    values = built.options | launch.arguments
    fewer_warps = [{"num_warps": values["num_warps"] // 2}] * (values["num_warps"] > 1)
    if "threads" in kinds:
        yield from fewer_warps
        return
    if grid := kinds.get("grid size"):
        factor = 1 << (-(-(grid.needed or 1) // (grid.limit or 1)) - 1).bit_length()
        if callable(built.captured.call.grid):
            yield from ({name: values[name] * factor} for name in blocks)
        return
    if "registers" in kinds:
        yield from fewer_warps
    # A kernel may hand a constexpr of its own to `tl.range(num_stages=...)`.
    depths = [name for name in values if "stages" in name.lower() and type(values[name]) is int]
    depths = depths if "shared memory" in kinds else []
    for name in depths:
        # Memory falls no faster than the number of buffers, which is the stages less one.
        hopeful = 1 + int((values[name] - 1) / excess(built))
        yield from ({name: n} for n in range(min(max(hopeful, 2), values[name] - 1), 1, -1))
    yield from ({name: values[name] // 2} for name in blocks if values[name] > _SMALLEST_BLOCK)
    yield from ({name: 1} for name in depths if values[name] > 1)
    if "registers" not in kinds:
        yield from fewer_warps
