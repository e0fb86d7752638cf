"""Loads that differ by a constant shift share one pointer, which saves registers and reading."""

import statistics
from collections.abc import Iterator, Mapping

import sympy

from tritonize.compiler.arrays import Index
from tritonize.compiler.emit.frame import Parameters
from tritonize.compiler.expr import Buffer
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import axes_in, product

_SIDES = (("front", "back"), ("up", "down"), ("left", "right"))


def stencil_centres(kernel: Kernel) -> dict[tuple[Buffer, Index], Index]:
    """For each load that has neighbours, the index in their midst."""
    families: dict[tuple[Buffer, Index], dict[Index, Index]] = {}
    for buffer, index in (load.detail for load in kernel.find("load")):
        if any(map(axes_in, index)):
            shifts, moving = zip(*(place.as_coeff_Add() for place in index), strict=True)
            families.setdefault((buffer, moving), {})[index] = shifts
    centres: dict[tuple[Buffer, Index], Index] = {}
    for (buffer, moving), members in families.items():
        middle = map(statistics.median_low, zip(*members.values(), strict=True))
        centre = tuple(map(sympy.Add, moving, middle))
        centres |= {(buffer, index): centre for index in members if len(members) > 1}
    return centres


def directions(centres: Mapping[tuple[Buffer, Index], Index]) -> dict[tuple[Buffer, Index], str]:
    """Such as "up_left", or "2up" for the second load that way.

    They are seen from the load that has no shift, or else from the centre. Loads at fixed
    places, such as `box[:, 2]`, go by those numbers.
    """
    families: dict[tuple[Buffer, Index], list[Index]] = {}
    for (buffer, index), centre in centres.items():
        families.setdefault((buffer, centre), []).append(index)
    found: dict[tuple[Buffer, Index], str] = {}
    for (buffer, centre), members in families.items():
        unshifted = tuple(place.as_coeff_Add()[1] for place in centre)
        origin = unshifted if unshifted in members else centre
        shifts = {x: [int(a - b) for a, b in zip(x, origin, strict=True)] for x in members}
        taken = [set(each) for each in zip(*shifts.values(), strict=True)]
        varying = [dim for dim, steps in enumerate(taken) if len(steps) > 1]
        if all(unshifted[dim] == 0 for dim in varying):
            found |= {(buffer, x): "_".join(str(x[dim]) for dim in varying) for x in members}
            continue
        # A shift along the channels or the batch is no direction in a picture.
        leading = max(2, len(centre) - len(_SIDES)) if len(centre) > len(_SIDES) else 0
        if any(len(steps) > 1 for steps in taken[:leading]):
            continue
        for index, own in shifts.items():
            words = []
            for shift, steps, sides in zip(own[::-1], taken[::-1], _SIDES[::-1], strict=False):
                if shift:
                    rank = sum(0 < step / shift <= 1 for step in steps)
                    words.append(str(rank) * (rank > 1) + sides[shift > 0])
            found[buffer, index] = "_".join(reversed(words))
    return found


def leads(buffer: Buffer, index: Index, centre: Index) -> bool:
    """Whether a load lies straight above or below the centre.

    Those go first, and bring in the tile's cache lines. The others wait until they are needed and
    then hit L1. Issued all at once they would all miss, which costs up to a tenth of the speed.
    """
    along = (buffer.order or range(len(index)))[-1]
    return index != centre and index[along] == centre[along]


def shift_terms(buffer: Buffer, index: Index, centre: Index, given: Parameters) -> Iterator[str]:
    """What to add to the centre's pointer, each term with its sign."""
    for dim, steps in enumerate(a - b for a, b in zip(index, centre, strict=True)):
        if steps == 0:
            continue
        if buffer.strided:
            stride = given.stride(buffer, dim)
        else:
            order = buffer.order or ()
            later = product(buffer.shape[other] for other in order[order.index(dim) + 1 :])
            if later.is_Integer:
                yield f" {'+-'[bool(steps < 0)]} {abs(steps) * later}"
                continue
            stride = given.size(later, f"{buffer.name}_stride{dim}")
        # A stride is 32 bits wide where it fits, and a multiple of it may not fit.
        term = stride if abs(steps) == 1 else f"{abs(steps)} * tl.cast({stride}, tl.int64)"
        yield f" {'+-'[bool(steps < 0)]} {term}"
