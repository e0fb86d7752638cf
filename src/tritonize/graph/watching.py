"""Catch what a reference does without running an op, and so without the dispatcher seeing it."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch

from tritonize.compat import fake
from tritonize.graph import value_reads
from tritonize.graph.copies import same_choice
from tritonize.graph.indexing import indexing
from tritonize.graph.memory import Root, Slot
from tritonize.graph.nodes import Node, View, leaves
from tritonize.graph.recorder import Recorder
from tritonize.graph.refusals import LeavesDeviceError, RefusalError, UnsupportedWriteError
from tritonize.graph.restated import RESTATED_FOR_AUTOGRAD
from tritonize.problem.errors import is_user_file

aten = torch.ops.aten
_RESHAPES = {
    "reshape": aten.reshape.default,
    "flatten": aten.flatten.using_ints,
    "ravel": aten.ravel.default,
}


@contextlib.contextmanager
def recording(recorder: Recorder, backward: bool = False) -> Iterator[None]:
    def reads_strides() -> None:
        recorder.memory.depends_on_strides = True

    def branched(condition: Any, outcome: bool) -> None:
        # PyTorch's own branches inside an op are about strides, or are among its guards.
        if not recorder.depth:
            condition = recorder.symbols.translated(condition)
            recorder.symbols.require(condition if outcome else sympy.Not(condition))

    def guess(condition: Any) -> bool | None:
        # A loss compares the lengths of two selections in Python, only to warn or raise.
        is_pytorch_asking = not recorder.depth and value_reads.inside_nn_functional()
        return recorder.symbols.agreed(condition) if is_pytorch_asking else None

    tensor: Any = torch.Tensor
    requires_grad, data = tensor.requires_grad, tensor.data
    autograd = _refusing(
        RefusalError(
            "this reads the state of autograd, which a generated file would not follow",
            "Decide in the caller, and pass the outcome as an argument.",
        )
    )
    seeding = _refusing(
        RefusalError("this seeds PyTorch, which a generated file would not", "Seed in the caller.")
    )
    differentiating = _refusing(
        RefusalError(
            "this runs autograd inside the reference, which is captured only with --backward",
            "Write the derivative out.",
        )
    )
    accumulating = _refusing(
        RefusalError(
            "this calls backward(), and a generated file would not add to any .grad",
            "Return what torch.autograd.grad gives, and add --backward.",
        )
    )
    replacing = _refusing(UnsupportedWriteError("assigns to a tensor's .data"))
    patches = [
        *fake.taking_symbols(),
        *value_reads.stand_ins(recorder.symbols),
        (tensor, "contiguous", _contiguous(recorder, tensor.contiguous)),
        *(
            (tensor, name, indexing(recorder, getattr(tensor, name)))
            for name in ("__getitem__", "__setitem__")
        ),
        (tensor, "cpu", _noticing(tensor.cpu, _refusing(LeavesDeviceError()))),
        *(
            (tensor, name, _noticing(getattr(tensor, name), reads_strides))
            for name in ("stride", "is_contiguous", "as_strided")
        ),
        (torch, "as_strided", _noticing(torch.as_strided, reads_strides)),
        (
            tensor,
            "requires_grad",
            property(_noticing(requires_grad.__get__, autograd), requires_grad.__set__),
        ),
        *((x, "backward", _noticing(x.backward, accumulating)) for x in (tensor, torch.autograd)),
        *[(torch.autograd, "grad", _noticing(torch.autograd.grad, differentiating))]
        * (not backward),
        (tensor, "data", property(data.__get__, _noticing(data.__set__, replacing))),
        *(
            (tensor, name, _if_sparse(recorder, getattr(tensor, name), answer))
            for name, answer in (("layout", torch.sparse_csr), ("is_sparse_csr", True))
        ),
        *(
            (torch.fft, name, _frequencies(getattr(torch.fft, name), halves=name == "rfftfreq"))
            for name in ("fftfreq", "rfftfreq")
        ),
        (torch, "is_grad_enabled", _noticing(torch.is_grad_enabled, autograd)),
        (torch, "manual_seed", _noticing(torch.manual_seed, seeding)),
        *[(torch.autograd.Function, "apply", _apply(recorder))] * (not backward),
    ]
    fake.list_factories()
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        for op, replacement in _for_autograd(recorder).items() if backward else ():
            stack.enter_context(fake.before_autograd(op, replacement))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(fake.guessing(guess))
        stack.enter_context(fake.watching_branches(branched))
        stack.enter_context(recorder.world.intercepting(recorder.handle, autograd=backward))
        yield


def _for_autograd(recorder: Recorder) -> dict[fake.Op, Callable[..., Any]]:
    """Autograd takes a composite op apart before the recorder sees it."""

    def restated(rule: Callable[..., Any], original: Callable[..., Any], *args: Any) -> Any:
        with recorder.world.unguarded():
            result = rule(*args)
        return original(*args) if result is NotImplemented else result

    def reshape(name: str, original: Callable[..., Any], source: torch.Tensor, *args: Any) -> Any:
        with recorder.world.unguarded():  # It asks only whether the strides allow a view.
            result = original(source, *args)
        if result is not source:
            _fork(recorder, name, source, result)
        return result

    rules = {op: functools.partial(restated, rule) for op, rule in RESTATED_FOR_AUTOGRAD.items()}
    return {**rules, **{op: functools.partial(reshape, name) for name, op in _RESHAPES.items()}}


def _fork(recorder: Recorder, name: str, source: torch.Tensor, result: torch.Tensor) -> None:
    """Note that other strides could make a view of this copy, or a copy of this view."""
    conditions = same_choice(recorder.symbols, name, source, result)
    before, after = recorder.slot(source).viewed(None, conditions), recorder.slot(result)
    after.root.forks = before.root.forks
    recorder.bind(result, dataclasses.replace(after, forks=before.forks))


def _refusing(error: RefusalError) -> Callable[[], None]:
    def refuse() -> None:
        raise error

    return refuse


def _noticing(original: Callable[..., Any], notice: Callable[[], None]) -> Callable[..., Any]:
    """`original`, after `notice()` if the caller is the user's own code."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        # A frame that held itself would keep its callers' dispatch guards until a collection.
        if is_user_file(sys._getframe(1).f_code.co_filename) and fake.is_faking():
            notice()
        return original(*args, **kwargs)

    return replacement


def _if_sparse(recorder: Recorder, original: Any, answer: Any) -> property:
    """The dense tensor that stands in for a sparse one must not give itself away."""
    return property(
        lambda x: answer if not recorder.depth and recorder.is_sparse(x) else original.__get__(x)
    )


def _frequencies(original: Callable[..., torch.Tensor], halves: bool) -> Callable[..., Any]:
    """PyTorch's own take n as a plain int, which would fix the length of the signal."""

    def frequencies(n: Any, d: Any = 1.0, **options: Any) -> torch.Tensor:
        dtype = options.get("dtype") or torch.get_default_dtype()
        if options.keys() - {"dtype", "device"} or dtype not in (torch.float32, torch.float64):
            return original(n, d, **options)
        steps = torch.arange(n // 2 + 1 if halves else n, device=options.get("device"))
        steps = steps if halves else torch.where(steps < (n + 1) // 2, steps, steps - n)
        return steps.to(dtype) * (1.0 / (n * d))

    return frequencies


def _contiguous(recorder: Recorder, original: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """On a tensor that is already contiguous, this method returns before the dispatcher."""

    def contiguous(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
        with recorder.world.unguarded():
            result = original(tensor, **options)
        if result is tensor and not recorder.depth:
            layout = options.get("memory_format", torch.contiguous_format)
            result = torch.ops.aten.alias(tensor)
            view = View("contiguous", (layout,))
            conditions = same_choice(recorder.symbols, "contiguous", tensor, result)
            recorder.bind(result, recorder.slot(tensor).viewed(view, conditions))
        elif recorder.world.has_autograd and not recorder.depth:
            _fork(recorder, "contiguous", tensor, result)
        return result

    return contiguous


def _apply(recorder: Recorder) -> classmethod:
    """A custom autograd Function runs without grad, yet its results do have a gradient."""
    original = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        tensors = [item for item in leaves([args, kwargs]) if torch.is_tensor(item)]
        tracked = torch.is_grad_enabled() and any(recorder.slot(x).tracked for x in tensors)
        result = original.__get__(None, cls)(*args, **kwargs)
        for item in leaves(result) if tracked and not recorder.depth else ():
            if (
                torch.is_tensor(item)
                and item.is_floating_point()
                and not recorder.slot(item).tracked
            ):
                value, source = recorder.describe(item), recorder.memory.use(recorder.slot(item))
                recorder.nodes.append(Node("clone", {"self": source}, [value]))
                recorder.bind(item, Slot(Root(value, tracked=True)))
        return result

    return classmethod(apply)
