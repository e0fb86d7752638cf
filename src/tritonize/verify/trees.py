"""Flatten nested tuples, lists and dicts into named leaves, and put them together again."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_leaves(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_leaves(item, f"{name}[{index}]")
    elif _is_record(value):
        for part in dataclasses.fields(value):
            yield from named_leaves(getattr(value, part.name), f"{name}.{part.name}")
    else:
        yield name, value


def leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value, "")]


def rebuilt(value: Any, new_leaves: Iterable[Any]) -> Any:
    """The nesting of `value` around other leaves."""
    return _filled(value, iter(new_leaves))


def _filled(item: Any, supply: Iterator[Any]) -> Any:
    if isinstance(item, dict):
        mapping = copy.copy(item)
        mapping.update({key: _filled(part, supply) for key, part in item.items()})
        return mapping
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))([_filled(part, supply) for part in item])
    if _is_record(item):
        record = copy.copy(item)
        for part in dataclasses.fields(item):
            object.__setattr__(record, part.name, _filled(getattr(item, part.name), supply))
        return record
    return next(supply)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
