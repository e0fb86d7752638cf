"""Conditions on the sizes under which `reshape` or `contiguous` copies just where the example did.

They assume the example's layout, and are enough, but may ask more than is needed.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from tritonize.compat import fake
from tritonize.graph.sizes import Size, product, same
from tritonize.graph.symbols import Symbols

Conditions = Callable[[], Iterator[Size]]
"""Worked out only when asked for, since few programs write to such a result."""


def same_choice(
    symbols: Symbols, name: str, source: torch.Tensor, result: torch.Tensor
) -> Conditions:
    """For a call of the op `name`, one of MAY_COPY."""
    geometry = source.shape, source.stride(), result.shape, result.stride()
    copied = not fake.shares_storage(source, result)
    return functools.partial(_conditions, symbols, name, copied, geometry)


def _conditions(
    symbols: Symbols, name: str, copied: bool, geometry: Sequence[Sequence[Any]]
) -> Iterator[Size]:
    """It copies if two neighbouring dimensions have a gap where the result has no cut."""
    sizes, strides, shape, steps = ([symbols.of(n, True) for n in each] for each in geometry)
    dims = [dim for dim, size in enumerate(sizes) if symbols.traced(size) > 1]
    if name == "contiguous":  # in any memory format
        dims.sort(key=lambda dim: -symbols.traced(steps[dim]))
    wants_dense = name in ("contiguous", "ravel")
    cuts = [] if wants_dense else [product(shape[k:]) for k in range(1, len(shape))]
    for outer, inner in reversed(list(itertools.pairwise(dims))):
        gapless = strides[outer], strides[inner] * sizes[inner]
        ways = [gapless, *((product(sizes[inner:]), cut) for cut in cuts)]
        held = [way for way in ways if symbols.traced(way[0] - way[1]) == 0]
        if not held:
            is_turned = symbols.traced(strides[outer]) < symbols.traced(strides[inner])
            yield from (sympy.Ne(sizes[dim], 1) for dim in (outer, inner))
            yield from (sympy.Ne(*way) for way in ways[is_turned:])
            return
        if not copied and not any(same(*way) for way in held):
            yield sympy.Eq(*held[0])
    if wants_dense and dims and copied:
        yield from (sympy.Ne(sizes[dims[-1]], 1), sympy.Ne(strides[dims[-1]], 1))
