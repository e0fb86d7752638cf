"""Describe a call's arguments, and say how they differ from those that were bundled."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .errors import BundleError
from .manifest import Json

ALIGNMENT = 16
"""Triton compiles a kernel differently for a pointer that divides by this."""
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
SCALARS = (type(None), bool, int, float, complex, str, torch.dtype)


def leaves(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each value under its name, and after a list, tuple or dict the values inside it."""
    for name, value in named:
        yield name, value
        if isinstance(value, list | tuple):
            yield from leaves((f"{name}[{k}]", item) for k, item in enumerate(value))
        elif isinstance(value, dict):
            yield from leaves((f"{name}[{key!r}]", item) for key, item in value.items())


def quick_key(values: Iterable[Any], tensors: list[torch.Tensor], addresses: list[int]) -> tuple:
    """Equal for calls that `describe` alike. Collects the tensors, in the order of `leaves`."""
    key: list[Any] = []
    for x in values:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            address = x.data_ptr()
            tensors.append(x)
            addresses.append(address)
            lazy = x.is_neg() or x.is_conj()
            key.append((x.dtype, x.shape, x.stride(), x.device, address % ALIGNMENT, lazy))
        elif kind in SCALARS:
            key.append(repr(x))  # unlike ==, it tells 1 from True and 0.0 from -0.0
        elif isinstance(x, list | tuple):
            key.append((list, quick_key(x, tensors, addresses)))
        elif isinstance(x, dict):
            key.append((tuple(x), quick_key(x.values(), tensors, addresses)))
        else:
            key.append(kind)
    return tuple(key)


def describe(name: str, value: Any) -> Json | str:
    """All that a recording may have baked in of one leaf."""
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if type(value) not in PLAIN_TENSORS:
        raise BundleError(
            f"{name} is of type {type(value).__name__}. A bundle takes plain tensors, numbers, "
            "strings, dtypes and None, and lists, tuples and dicts of them."
        )
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise BundleError(f"{name} is not a dense tensor, and a bundle takes no other kind.")
    if value.is_neg() or value.is_conj():
        raise BundleError(f"{name} is a lazy view. Pass {name}.resolve_conj().resolve_neg().")
    return {**layout_of(value), "misalignment": value.data_ptr() % ALIGNMENT}


def layout_of(tensor: torch.Tensor) -> Json:
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
    }


def span(layout: Json) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if 0 in layout["shape"]:
        return 0
    last = sum((n - 1) * step for n, step in zip(layout["shape"], layout["strides"], strict=True))
    return (last + 1) * getattr(torch, layout["dtype"]).itemsize


def differences(wanted: Json, found: Json) -> list[str]:
    """One sentence for each leaf of a call that is not as it was bundled."""
    pairs = ((name, form, found[name]) for name, form in wanted.items() if name in found)
    return [text for name, form, given in pairs if (text := _difference(name, form, given))]


def _difference(name: str, wanted: Json | str, found: Json | str) -> str | None:
    if isinstance(wanted, str) or isinstance(found, str):
        ours, theirs = (form if isinstance(form, str) else "a tensor" for form in (wanted, found))
        return None if wanted == found else f"{name} must be {ours}, not {theirs}"
    if wanted["dtype"] != found["dtype"]:
        return f"{name} must have dtype {wanted['dtype']}, not {found['dtype']}"
    if wanted["shape"] != found["shape"]:
        return f"{name} must have shape {wanted['shape']}, not {found['shape']}"
    if 0 in wanted["shape"]:
        return None
    steps = zip(wanted["shape"], wanted["strides"], found["strides"], strict=True)
    if any(size > 1 and ours != theirs for size, ours, theirs in steps):
        return f"{name} must have strides {wanted['strides']}, not {found['strides']}"
    if wanted["misalignment"] != found["misalignment"]:
        return (
            f"{name} must have an alignment of {wanted['misalignment']} bytes past a multiple of "
            f"{ALIGNMENT}, not {found['misalignment']}"
        )
    return None
