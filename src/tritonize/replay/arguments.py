"""A call's arguments, and what about them a CUDA graph bakes in."""

import enum
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch

from tritonize.compat.torch_trees import tree_flatten, tree_unflatten
from tritonize.errors import InputError

CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class Arguments:
    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, args: tuple, kwargs: dict[str, Any]) -> Self:
        return cls(*tree_flatten((args, dict(sorted(kwargs.items())))))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def given_to(self, function: Callable[..., Any]) -> Any:
        args, kwargs = tree_unflatten(self.leaves, self.structure)
        result = function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        if structure != self.structure or any(map(operator.is_not, leaves, self.leaves)):
            raise InputError(
                "This call changes a list or a dict that it is given, which a replay would not do. "
                "Return the new values, or write into the tensors in place, as `copy_` does."
            )
        return result

    def copied(self) -> Self:
        """A tensor that was passed twice is copied once."""
        with torch.inference_mode(False), torch.no_grad():  # so that the copies count their changes
            copies = {id(x): x.clone() for x in self.tensors}
        return type(self)([copies.get(id(leaf), leaf) for leaf in self.leaves], self.structure)

    def key(self) -> Hashable:
        """Calls with equal keys can share a graph. Raises InputError for what no graph can take."""
        places: dict[int, int] = {}
        parts: list[Any] = []
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                first = places.setdefault(id(leaf), len(parts))
                parts.append((first, leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
            elif isinstance(leaf, CONSTANTS):
                parts.append((type(leaf), repr(leaf)))  # 0.0 == -0.0, and NaN != NaN
            else:
                raise InputError(
                    f"graphed cannot tell whether a {type(leaf).__name__} has changed between "
                    "calls. Pass dense tensors, numbers and strings, in lists, tuples and dicts."
                )
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = torch.is_grad_enabled(), autocast
        return self.structure, *parts, *modes

    def share_memory(self) -> bool:
        distinct = {id(x): x for x in self.tensors if x.numel()}.values()
        return len({x.untyped_storage().data_ptr() for x in distinct}) < len(distinct)
