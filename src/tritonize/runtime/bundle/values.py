"""Rebuild the views, constants and containers that a recording describes."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from .manifest import Json
from .signature import layout_of

Maker = Callable[[list], Any]
"""Makes a value from a call's buffers."""

_PARSERS: dict[str, Callable[[str], Any]] = {
    "NoneType": lambda text: None,
    "bool": lambda text: text == "True",
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
    "dtype": lambda text: getattr(torch, text.removeprefix("torch.")),
}
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


def scalar_form(value: Any) -> Json:
    """As text, since JSON has no infinity."""
    return {"type": type(value).__name__, "value": str(value)}


def scalar_of(form: Json) -> Any:
    return _PARSERS[form["type"]](form["value"])


def view_form(tensor: torch.Tensor, buffer: str, offset: int) -> Json:
    """`offset` is in bytes from the buffer's first element."""
    return {"type": "tensor", "buffer": buffer, "offset": offset, **layout_of(tensor)}


def maker(form: Json, slots: dict[str, int], layouts: dict[str, Json]) -> Maker:
    kind = form["type"]
    if kind == "tensor":
        return _view_maker(form, slots[form["buffer"]], layouts[form["buffer"]])
    if kind in _PARSERS:
        value = scalar_of(form)
        return lambda buffers: value
    parts = [maker(item, slots, layouts) for item in form["items"]]
    if kind == "dict":
        keys = [scalar_of(key) for key in form["keys"]]
        return lambda buffers: {key: part(buffers) for key, part in zip(keys, parts, strict=True)}
    build: Any = _SEQUENCES.get(kind)
    if build is None:
        named: Any = collections.namedtuple(form["name"], form["fields"])  # type: ignore[misc]
        build = named._make
    return lambda buffers: build([part(buffers) for part in parts])


def _view_maker(form: Json, slot: int, layout: Json) -> Maker:
    shape, strides, offset = form["shape"], form["strides"], form["offset"]
    if not offset and all(form[key] == layout[key] for key in ("dtype", "shape", "strides")):
        return lambda buffers: buffers[slot]
    dtype = getattr(torch, form["dtype"])

    def view(buffers: list) -> torch.Tensor:
        base = buffers[slot]
        start = (base.storage_offset() * base.element_size() + offset) // dtype.itemsize
        if base.dtype == dtype:
            return base.as_strided(shape, strides, start)
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)

    return view
