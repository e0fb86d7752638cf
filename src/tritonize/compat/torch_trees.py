"""Take nested arguments apart, with every container type that libraries have told PyTorch of."""

from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]
