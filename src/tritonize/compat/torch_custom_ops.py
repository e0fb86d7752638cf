"""Look inside `torch.library.custom_op`, whose body meta tensors never reach."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._library import custom_ops


def defining_module(name: str) -> str | None:
    """Of an operator "namespace::name" that `custom_op` made."""
    op = custom_ops.OPDEFS.get(name)
    return op._init_fn.__module__ if op and not _is_triton_op(op) else None


@contextlib.contextmanager
def real_bodies(context: Callable[[], AbstractContextManager]) -> Iterator[None]:
    """Each operator defined outside PyTorch runs its CUDA body, in `context`, on any tensor.

    A call of an operator switches off the modes around it, so they have to be entered again.
    """
    with contextlib.ExitStack() as stack:
        for op in list(custom_ops.OPDEFS.values()):
            if not getattr(op._init_fn, "__module__", "").startswith("torch.") or _is_triton_op(op):
                body = _inside(context, op._backend_fns.get("cuda") or op._init_fn)
                if None not in op._backend_fns and "cpu" not in op._backend_fns:
                    op.register_kernel("cpu", op._init_fn)
                stack.enter_context(mock.patch.object(op, "_abstract_fn", body))
                replaced = dict.fromkeys(op._backend_fns, body)
                stack.enter_context(mock.patch.dict(op._backend_fns, replaced))
        yield


def _is_triton_op(op: Any) -> bool:
    return op._init_fn.__module__ == "torch._library.triton"


def _inside(context: Callable[[], AbstractContextManager], body: Callable) -> Callable:
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return body(*args, **kwargs)

    return run
