"""What an ATen op's schema says about a call of it, and where a tensor keeps its values."""

from typing import Any

import torch

_SPARSE_ARRAYS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def named_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument under its name, in the schema's order, defaults included."""
    return {
        item.name: args[index] if index < len(args) else kwargs.get(item.name, item.default_value)
        for index, item in enumerate(op._schema.arguments)
    }


def changed_arguments(op: Any) -> dict[str, bool]:
    """The arguments that the op writes to, each with whether it is a mere `out=`."""
    return {
        item.name: item.is_out
        for item in op._schema.arguments
        if item.alias_info is not None and item.alias_info.is_write
    }


def arrays_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors that hold its data, values last. Empty for an opaque layout."""
    if tensor.layout in _SPARSE_ARRAYS:
        return [getattr(tensor, name)() for name in _SPARSE_ARRAYS[tensor.layout]]
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return [tensor] if plain and torch._C._has_storage(tensor) else []
