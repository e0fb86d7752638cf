"""A module's loose tensors, which its state_dict leaves out, and those that a call replaces."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tritonize.compat.torch_modules import attribute_tables, computed_weights
from tritonize.compat.torch_tensors import version


def _places(function: object) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each tensor attribute: its dotted name, its table, and its key in that."""
    for path, part in function.named_modules() if isinstance(function, torch.nn.Module) else ():
        computed = computed_weights(part)  # Made anew before each call, they are no state.
        for table in attribute_tables(vars(part)):
            for key, item in table.items():
                if isinstance(item, torch.Tensor) and key not in computed:
                    yield f"{path}.{key}".lstrip("."), table, key


def attributes(function: object) -> dict[str, torch.Tensor]:
    return {name: table[key] for name, table, key in _places(function)}


@contextlib.contextmanager
def noting_changes(function: object, found: set[str]) -> Iterator[None]:
    """Adds the loose tensors that are written, or replaced by their like.

    One that changes its shape or type is taken for a cache, which a candidate need not keep.
    """
    if not isinstance(function, torch.nn.Module):
        yield
        return
    listed = {id(item) for item in function.state_dict(keep_vars=True).values()}
    before = {n: (x, version(x)) for n, x in attributes(function).items() if id(x) not in listed}
    yield
    for name, new in attributes(function).items() if before else ():
        old, count = before.get(name, (new, version(new)))
        is_alike = (new.shape, new.dtype) == (old.shape, old.dtype)
        if is_alike and (new is not old or version(old) != count):
            found.add(name)


@contextlib.contextmanager
def keeping_in_place(function: object, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Afterwards the module holds these of its tensors again, whatever it assigned."""
    wanted = set(map(id, tensors))
    kept = [(table, key, table[key]) for _, table, key in _places(function)]
    yield
    for table, key, tensor in kept:
        if id(tensor) in wanted:
            table[key] = tensor
