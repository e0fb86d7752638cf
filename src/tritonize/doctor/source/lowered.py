"""How the compiler turned each load and store into a warp's requests: from TTGIR and assembly."""

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tritonize.launches.instructions import widest_load

Position = tuple[int, int]
"""A line and a column."""

# The first that matches names an operation of TTGIR.
_KINDS = {
    "atomic": r"tt\.atomic_(rmw|cas)|buffer_atomic|async_tma_reduce",
    "store": r"tt\.store|buffer_store|tma_copy_local_to_global|async_tma_scatter",
    "load": r"tt\.load|buffer_load|copy_global_to_local|async_tma_gather",
}


@dataclass(frozen=True)
class Operation:
    kind: str
    position: Position
    shape: tuple[int, ...]
    layout: str
    bits: int | None
    """What a thread moves with one instruction. None for a bulk copy, which no thread makes."""
    bulk: bool
    pipelined: bool
    """It goes straight to shared memory, ahead of its use and past L1."""

    def requests(self, itemsize: int) -> np.ndarray | None:
        """A row for each request of a warp, with the tile's flat indices. None if unknown."""
        bases = _bases(self.layout, self.shape)
        if bases is None or self.bits is None:
            return None
        registers, lanes, others = ([step for step in steps if step] for steps in bases)
        together = max(self.bits // (8 * itemsize), 1).bit_length() - 1
        within = _spanned(registers[:together] + lanes)
        return _spanned(registers[together:] + others)[:, None] ^ within


def operations_in(ttgir: str, assembly: str) -> list[Operation]:
    aliases = dict(re.findall(r"^(#\w+) = (.*)$", ttgir, re.MULTILINE))
    widths = _widths(assembly)
    found = []
    for line in ttgir.splitlines():
        name = re.match(r"\s*(?:%\S+ = )?\"?([\w.]+)", line)
        kinds = [kind for kind, form in _KINDS.items() if name and re.search(form, name[1])]
        if not name or not kinds or not (position := _position(line, aliases)):
            continue
        tile = re.search(r"tensor<((?:\d+x)+)(?:!tt\.ptr<[^>]*>|\w+), (#.*?)>(?:[ ,)]|$)", line)
        layout, bulk = tile[2] if tile else "", "tma" in name[1]
        for _ in range(3):  # A slice names its parent.
            layout = re.sub(r"#\w+\b(?!\.)", lambda alias: aliases.get(alias[0], ""), layout)
        found.append(
            Operation(
                kinds[0],
                position,
                tuple(map(int, tile[1].split("x")[:-1])) if tile else (),
                layout,
                None if bulk else widths.get((kinds[0], position)),
                bulk,
                bulk or "local" in name[1],
            )
        )
    return list(dict.fromkeys(found))


def local_array_bytes(assembly: str) -> int:
    """The part of a thread's stack that is no spill: `sin` and its like keep a table there."""
    sizes = re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", assembly)
    return sum(-(-int(size) // 8) * 8 for size in sizes)


def _position(line: str, aliases: dict[str, str]) -> Position | None:
    """A location may be a name or a call site. The first that either holds is the innermost."""
    text = line[line.rfind(" loc(") :]
    while not (found := re.search(r'":(\d+):(\d+)', text)):
        if not (alias := re.search(r"#loc\d*", text)):
            return None
        text = aliases.get(alias[0], "")
    return int(found[1]), int(found[2])


def _widths(assembly: str) -> dict[tuple[str, Position], int]:
    widths: dict[tuple[str, Position], int] = {}
    for position, line in _located(assembly):
        kind, as_load = "load", line
        if re.search(r"\b(atom|red)\.|_atomic_", line):
            vector = re.search(r"\.v(\d)\b", line)
            size = re.search(r"\.b?[bfsu](\d+)(x2)?\s", line)
            bits = int(size[1]) * (2 if size[2] else 1) if size else 32
            widths["atomic", position] = bits * int(vector[1] if vector else 1)
            continue
        if re.search(r"\bst\.|_store_", line):
            kind, as_load = "store", re.sub(r"\bst\.", "ld.", line).replace("_store_", "_load_")
        if bits := widest_load(as_load) or 0:
            widths[kind, position] = max(bits, widths.get((kind, position), 0))
    return widths


def _located(assembly: str) -> Iterator[tuple[Position, str]]:
    position, inline = (0, 0), False
    for line in assembly.splitlines():
        if "inline asm" in line:
            inline = "begin" in line
        elif mark := re.match(r"\s*\.loc\s+\d+\s+(\d+)\s+(\d+)", line):
            if not inline:  # Newer compilers count the lines of inline assembly as the source's.
                position = int(mark[1]), int(mark[2])
        elif "global" in line or "buffer_" in line:
            yield position, line


def _bases(layout: str, shape: tuple[int, ...]) -> tuple[list[int], list[int], list[int]] | None:
    """What each bit of a register's, a lane's and a warp's number adds to the flat index."""
    if not shape:
        return [], [], []
    if sliced := re.match(r"#ttg\.slice<\{dim = (\d+), parent = (.*)", layout):
        axis = int(sliced[1])
        return _bases(sliced[2], (*shape[:axis], 1, *shape[axis:]))
    lists = re.findall(r"(\w+) = (\[[][\d, ]*\])", layout)
    fields = {name: ast.literal_eval(text) for name, text in lists}
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if layout.startswith("#ttg.linear"):
        registers, lanes, warps, blocks = (
            [
                sum(k % size * stride for k, size, stride in zip(base, shape, strides, strict=True))
                for base in fields.get(name, ())
            ]
            for name in ("register", "lane", "warp", "block")
        )
        return registers, lanes, warps + blocks
    if not layout.startswith("#ttg.blocked"):
        return None
    covered = [1] * len(shape)

    def steps(sizes: list[int] | tuple[int, ...]) -> list[int]:
        found = []
        for axis in fields["order"]:
            for _ in range(sizes[axis].bit_length() - 1):
                if covered[axis] < shape[axis]:
                    found.append(covered[axis] * strides[axis])
                    covered[axis] *= 2
        return found

    own, lanes, warps = (
        steps(fields[n]) for n in ("sizePerThread", "threadsPerWarp", "warpsPerCTA")
    )
    return own + steps(shape), lanes, warps


def _spanned(steps: list[int]) -> np.ndarray:
    indices = np.zeros(1, np.int64)
    for step in steps:
        indices = np.concatenate([indices, indices ^ step])
    return indices
