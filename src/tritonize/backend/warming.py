"""Compile a file's kernels side by side, before its first call would compile them in turn."""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch

from tritonize.backend.loading import Loaded
from tritonize.backend.rehearsing import Rehearsal, gradients, unobserved
from tritonize.compat.torch_dynamo import fake_mode
from tritonize.compiler.library import FUNCTIONS
from tritonize.launches.record import Launch, record_launches
from tritonize.runtime import library


def launches_of(file: Loaded, rehearsal: Rehearsal) -> list[Launch]:
    """Found on fake tensors: with kernels skipped, PyTorch's ops would index with garbage."""
    calls: dict[tuple, Any] = {}

    def note(
        kernel: Any, plan: Any, tensors: tuple, extents: tuple, ints: tuple = (), floats: tuple = ()
    ) -> None:
        # Only a pointer's type and alignment reach the compiler.
        pointers = tuple((x.dtype, x.storage_offset() % 16) for x in tensors)
        tuned = file.look_up(kernel, plan, tensors, extents)
        programs, config = plan(tensors[0].element_size(), *extents, **tuned)
        if programs:
            calls[kernel.fn, pointers, extents, ints] = kernel, floats, config

    names = file.generated.runtime_names
    stand_ins = {"launch": note} | {x: getattr(library, f"empty_{x}", None) for x in FUNCTIONS}
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            if stand_in and file.own(name, None):
                stack.enter_context(mock.patch.object(file.module, names[name], stand_in))
        stack.enter_context(unobserved())
        stack.enter_context(fake_mode())
        args = dict(zip(rehearsal.names, map(_like, rehearsal.args), strict=True))
        gradients(file.function(*args.values()), args, torch.empty_like)

    def launch_all() -> None:
        for (_, pointers, extents, ints), (kernel, floats, config) in calls.items():
            tensors = [_pointer(*pointer) for pointer in pointers]
            kernel[(1,)](*tensors, *extents, *ints, *floats, **config)

    return record_launches(launch_all)


def _like(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    offset = item.storage_offset() % 16
    reach = sum(max(n - 1, 0) * step for n, step in zip(item.shape, item.stride(), strict=True))
    memory = torch.empty(offset + reach + 1, dtype=item.dtype, device=item.device)
    twin = memory.as_strided(item.shape, item.stride(), offset).detach()
    return twin.requires_grad_(item.requires_grad and torch.is_grad_enabled())


@functools.cache
def _pointer(dtype: torch.dtype, offset: int) -> torch.Tensor:
    return torch.empty(32, dtype=dtype, device="meta")[offset:]
