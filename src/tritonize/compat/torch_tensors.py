"""What a tensor knows of itself, and has no public name for."""

import torch


def version(tensor: torch.Tensor) -> int:
    """The count of in-place changes that autograd keeps."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes it to be a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def stored_elements(tensor: torch.Tensor) -> int:
    """Of a sparse tensor, its entries."""
    return tensor._nnz() if "sparse" in str(tensor.layout) else tensor.numel()
