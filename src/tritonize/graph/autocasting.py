"""An op arrives whole, so autocast cannot reach its parts. Its operands are cast instead."""

import contextlib
from typing import Any

import torch

from tritonize.compat import fake
from tritonize.compat.torch_schemas import changed_arguments, named_arguments
from tritonize.graph.nodes import leaves, map_leaves
from tritonize.graph.plain import on_plain_sizes
from tritonize.graph.symbols import Symbols

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def autocast_operands(symbols: Symbols, op: fake.Op, args: tuple, kwargs: dict) -> Any:
    """`args` and `kwargs`, in the type that autocasting the op's parts would give its result."""
    if not (dtype := _changed_type(symbols, op, args, kwargs)):
        return args, kwargs
    with symbols.world.in_parts():
        return map_leaves(
            (args, kwargs), lambda x: x.to(dtype) if torch.is_tensor(x) and x.dtype in _TYPES else x
        )


def _changed_type(symbols: Symbols, op: fake.Op, args: tuple, kwargs: dict) -> torch.dtype | None:
    device = next((x.device.type for x in leaves(args) if torch.is_tensor(x)), None)
    if device is None or op.is_view or not fake.is_composite(op):
        return None

    def result_type() -> torch.dtype | None:
        result = on_plain_sizes(symbols, op, named_arguments(op, args, kwargs))
        return getattr(result, "dtype", None)

    # If the op fails, the call itself will say why.
    with fake.as_called(), contextlib.suppress(Exception):
        if not torch.is_autocast_enabled(device) or fake.obeys_autocast(op, device):
            return None
        cast = None if changed_arguments(op) else result_type()
        with torch.autocast(device, enabled=False):
            return cast if cast and cast != result_type() else None
    return None
