"""Interpret chosen programs of a kernel that was imported for the compiler, without any memory.

An observer sees each address and answers each load. This changes Triton for good, and nothing can
be compiled afterwards, so do it in a fork.
"""

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, MethodType, SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

from tritonize.compat import (
    triton_arithmetic,
    triton_executor,
    triton_libdevice,
    triton_reductions,
    triton_syntax,
)
from tritonize.compat.triton_binaries import is_descriptor, unwrapped

Kind = Literal["load", "store", "atomic"]
Program = tuple[int, int, int]


class Place(NamedTuple):
    """The extent of an expression in a kernel's source. Each end is a line and a column."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]


class Observer(Protocol):
    def access(
        self, kind: Kind, addresses: np.ndarray, mask: np.ndarray, itemsize: int, fleeting: bool
    ) -> None:
        """What is `fleeting` was marked to leave the cache first."""

    def values(self, addresses: np.ndarray, dtype: np.dtype, floating: bool) -> np.ndarray | None:
        """What a load finds, or None for stand-ins of no meaning."""

    def loop(self, steps: Iterator[Any], count: int) -> Iterable[Any]:
        """Those of a loop's steps that are to run."""

    def arithmetic(self, op: Any, operands: tuple[np.ndarray, ...], result: np.ndarray) -> None:
        """An operation on floats. A sum along an axis is an `np.add` of one operand."""

    def dot(self, products: int, bits: int, precision: str) -> None: ...


def current_place() -> Place:
    """The innermost expression of the user's that is being interpreted."""
    frame: Any = sys._getframe(1)
    while "interpreter_semantic" not in frame.f_globals or frame.f_code.co_filename.startswith(
        triton_executor.LIBRARY_FOLDERS
    ):
        frame = frame.f_back
    return _place(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@functools.cache
def _place(code: CodeType, file: str, offset: int) -> Place:
    line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return Place(file, (line or 0, column or 0), (last or 0, end or 0))


def program_runner(
    kernel: Any,
    arguments: dict[str, Any],
    grid: Program,
    address_of: Callable[[str, Any], int],
    observer: Observer,
) -> Callable[[Program], None]:
    """A function that runs one program. `address_of(parameter, tensor)` places each tensor."""
    if kernel.is_gluon():
        raise NotImplementedError("it is written in Gluon")
    _interpret_everything()
    _report_to(observer)
    given = {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if not parameter.is_constexpr:
            value = _placed(value, functools.partial(address_of, parameter.name))
        given[parameter.name] = triton_executor._argument(
            value, parameter, not parameter.do_not_specialize
        )
    builder = interpreter.interpreter_builder
    builder.set_grid_dim(*grid)

    def run(program: Program) -> None:
        builder.set_grid_idx(*program)
        with np.errstate(all="ignore"):
            kernel(**given)

    return run


def _placed(value: Any, address_of: Callable[[Any], int]) -> Any:
    if isinstance(value, tuple):
        items = [_placed(item, address_of) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_descriptor(value):
        value = dataclasses.replace(value)
        value.base = _placed(value.base, address_of)
    elif hasattr(value, "data_ptr"):
        return _Pointer(value.dtype, address_of(unwrapped(value)))
    return value


@dataclasses.dataclass
class _Pointer:
    dtype: Any
    address: int

    def data_ptr(self) -> int:
        return self.address


@functools.cache
def _interpret_everything() -> None:
    for mend in (triton_executor, triton_syntax, triton_arithmetic, triton_libdevice):
        mend.install()
    triton_reductions.install()
    jit.JITFunction.__call__ = lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)
    jit.JITFunction.__get__ = lambda self, owner, _: (
        self if owner is None else MethodType(self, owner)
    )
    # Values are stand-ins, so no promise about them can be held against the kernel.
    tl.multiple_of = tl.core.multiple_of = lambda input, values, **_: input
    builder = interpreter.interpreter_builder
    builder.create_assume = builder.create_assert = builder.create_print = lambda *args: None


@functools.cache
def _rewritten(function: Any) -> Any:
    # What was imported by name, as from libdevice, is still the compiler's.
    for name, value in list(function.__globals__.items()):
        if inspect.isfunction(value) and value.__module__.startswith("triton.language"):
            module = sys.modules[value.__module__]
            function.__globals__[name] = getattr(module, value.__name__, value)
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _report_to(observer: Observer) -> None:
    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle

    def touch(
        kind: Kind, pointers: Any, mask: Any, *hints: Any
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        element = pointers.get_element_ty()
        addresses = np.asarray(pointers.data).view(np.int64)
        # A descriptor's mask is a bare array, whose `data` is a buffer.
        active = np.broadcast_to(True if mask is None else np.asarray(mask.data), addresses.shape)
        fleeting = any(getattr(hint, "name", "") == "EVICT_FIRST" for hint in hints)
        itemsize = triton_arithmetic.numpy_dtype(element).itemsize
        observer.access(kind, addresses, active, itemsize, fleeting)
        return addresses, active, element

    def load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        addresses, active, element = touch("load", pointers, mask, *args)
        dtype = triton_arithmetic.numpy_dtype(element)
        values = observer.values(addresses, dtype, element.is_floating())
        values = np.zeros(addresses.shape, dtype) if values is None else values
        if not active.all():
            values = np.where(active, values, 0 if other is None else other.data).astype(dtype)
        return handle(values, element)

    def update(op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        return handle(ticket(touch("atomic", pointers, mask)[0], value), value.dtype.scalar)

    counters: dict[tuple[Any, int], np.ndarray] = {}

    def ticket(addresses: np.ndarray, value: Any) -> np.ndarray:
        """A scalar counts up, so that a loop which draws tickets comes to an end."""
        old = np.zeros_like(value.data)
        if addresses.size == 1 and old.dtype.kind in "iu":
            key = builder.grid_idx, addresses.item()
            old = counters.get(key, old)
            counters[key] = old + value.data
        return old

    def swap(pointers: Any, expected: Any, *args: Any) -> Any:
        touch("atomic", pointers, None)
        return expected  # Every lock is free.

    def reduce_tile(kind: Any, descriptor: Any, value: Any, indices: Any) -> None:
        touch("atomic", *descriptor.materialize_pointers(indices))

    def dot(a: Any, b: Any, accumulator: Any, precision: Any, *args: Any) -> Any:
        products = accumulator.data.size * a.data.shape[-1]
        observer.dot(products, a.dtype.primitive_bitwidth, precision.name.lower())
        return accumulator

    def binary(lhs: Any, rhs: Any, op: Any) -> Any:
        result = triton_arithmetic._binary(lhs, rhs, op)
        if lhs.dtype.is_floating():
            observer.arithmetic(op, (lhs.data, rhs.data), result.data)
        return result

    def reduce(input: Any, axis: Any, combine_fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = triton_reductions._reduce(input, axis, combine_fn, *args, **kwargs)
        if combine_fn is tl.standard._sum_combine and input.dtype.is_floating():
            observer.arithmetic(np.add, (input.handle.data,), result.handle.data)
        return result

    def steps(*bounds: Any, step: Any = None, **hints: Any) -> Iterable[Any]:
        given = [bound for bound in (*bounds, step) if bound is not None]
        count = len(range(*([0] * (len(bounds) == 1)), *given))
        return observer.loop(_EVERY_STEP(*bounds, step=step), count)

    builder.create_masked_load = load
    builder.create_masked_store = lambda to, value, mask, *hints: touch("store", to, mask, *hints)
    # Without a mask, the interpreter would drop the hints.
    builder.create_store = lambda to, value, *hints: touch("store", to, None, *hints)
    builder.create_atomic_rmw, builder.create_atomic_cas = update, swap
    builder.create_descriptor_reduce = reduce_tile
    builder.create_dot, builder.binary_op = dot, binary
    builder.create_inline_asm = _inline_assembly
    tl.reduce = tl.core.reduce = reduce
    triton_syntax._Meaning.steps = staticmethod(steps)  # type: ignore[method-assign,assignment]


_EVERY_STEP = triton_syntax._Meaning.steps


def _inline_assembly(text: str, constraints: str, values: Any, types: Any, *args: Any) -> Any:
    """Floats seldom become addresses, so any will do."""
    if not all(kind.scalar.is_floating() for kind in types):
        raise NotImplementedError("it has inline assembly that gives integers")
    ones = np.ones(values[0].data.shape if values else 1, np.float32)
    return SimpleNamespace(get_result=lambda k: triton_arithmetic.handle_of(ones, types[k].scalar))


def definition(kernel: Any) -> tuple[str, int]:
    """The file and line of a kernel's `def`."""
    lines, first = inspect.getsourcelines(kernel.fn)
    decorators = next(k for k, line in enumerate(lines) if line.lstrip().startswith("def "))
    return kernel.fn.__code__.co_filename, first + decorators
