"""`x[...]` with numbers that PyTorch's own indexing would fix, or would have to know."""

from collections.abc import Callable
from typing import Any

import torch

from tritonize.compat import fake
from tritonize.graph.recorder import Recorder

aten = torch.ops.aten
_PLAIN = (int, slice, type(None), type(...))


def indexing(recorder: Recorder, original: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for `__getitem__` or `__setitem__`, which applies such parts of a key itself."""

    def is_unknown(bound: Any) -> bool:
        return type(bound) is torch.SymInt and bool(recorder.symbols.unknown_in(bound))

    def index(tensor: torch.Tensor, key: Any, *value: Any) -> Any:
        parts = list(key) if isinstance(key, tuple) else [key]
        if not all(type(x) in (*_PLAIN, torch.SymInt) or is_one_integer(x) for x in parts):
            return original(tensor, key, *value)
        for k, part in reversed(list(enumerate(parts))):
            if type(part) is torch.SymInt:
                tensor = tensor.select(_dim_of(k, parts, tensor), part)
                del parts[k]
            elif torch.is_tensor(part):
                tensor = _looked_up(recorder, tensor, _dim_of(k, parts, tensor), part)
                del parts[k]
            elif type(part) is slice:
                given: tuple[Any, ...] = (
                    part.start,
                    part.stop,
                    1 if part.step is None else part.step,
                )
                bounds = [x.item() if is_one_integer(x) else x for x in given]
                if any(map(is_unknown, bounds)):
                    tensor = aten.slice(tensor, _dim_of(k, parts, tensor), *bounds)
                    parts[k] = slice(None)
        return original(tensor, tuple(parts), *value)

    return index


def is_one_integer(item: Any) -> bool:
    return fake.is_fake(item) and not item.ndim and item.dtype in (torch.int32, torch.int64)


def _dim_of(k: int, parts: list[Any], tensor: torch.Tensor) -> int:
    before, after = ([x for x in side if x is not None] for side in (parts[:k], parts[k + 1 :]))
    return tensor.ndim - 1 - len(after) if any(x is ... for x in before) else len(before)


def _looked_up(recorder: Recorder, tensor: torch.Tensor, dim: int, place: Any) -> torch.Tensor:
    """PyTorch would read `place` on the host and give a view. This is a copy on the device."""
    result = aten.index(tensor, [*[None] * dim, place.long()])
    for each in (tensor, result):
        recorder.slot(each).root.frozen_by = "memory that a tensor index picks a view of"
    return result
