"""Run a grid in Triton's interpreter, with a GPU's argument types and with address checks."""

import dataclasses
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import autotuner, interpreter, jit
from triton.runtime.errors import InterpreterError
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonize.compat import triton_schedule
from tritonize.compat.triton_autotune import run_once

LIBRARY_FOLDERS = tuple(str(Path(file).parent) for file in (triton.__file__, __file__))


class OutOfBounds(Exception):
    """A load, a store or an atomic outside every tensor that the kernel was given."""


class FalsePromise(ValueError):
    """A hint to the compiler that does not hold. On a GPU nothing would report it."""


@dataclasses.dataclass(frozen=True)
class _Span:
    name: str
    start: int
    stop: int


# The storages of the running launch. Empty when its addresses cannot be checked.
_spans: list[_Span] = []


def install() -> None:
    # Triton patches its language again for every launch and every call of a jit function, which
    # is most of the time that a small program takes. Once is enough: this process never compiles.
    interpreter._patch_lang(install)
    interpreter._patch_lang(tl.standard.sum.fn)
    function = interpreter.InterpretedFunction
    function.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    function.run = _run
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    tl.multiple_of = tl.core.multiple_of = _multiple_of
    autotuner.Autotuner.do_bench = staticmethod(run_once)

    builder = interpreter.interpreter_builder
    # The overflow checks only feed assertions that are off outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.create_masked_load = _guarded(builder.create_masked_load, "load", 0, 1)
    builder.create_masked_store = _guarded(builder.create_masked_store, "store", 0, 2)
    builder.create_atomic_rmw = _guarded(builder.create_atomic_rmw, "atomic", 1, 3)
    builder.create_atomic_cas = _guarded(builder.create_atomic_cas, "atomic", 0, None)
    builder.create_int_to_ptr = _int_to_ptr


def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    signature = inspect.signature(self.fn)
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in self.arg_names})
    bound.apply_defaults()
    given = hosted = bound.arguments
    sizes = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    body = self.rewrite()

    copier = interpreter.GridExecutor(body, self.arg_names, grid)
    copied = any(tensor.device.type != "cpu" for _, tensor in _tensors(given))
    if copied:
        _, hosted = copier._init_args_hst((), given)
    _spans[:] = [_span(name, tensor) for name, tensor in _tensors(hosted)]
    unspecialized = self.kwargs.get("do_not_specialize") or ()
    arguments = {
        name: _argument(
            value,
            jit.KernelParam(index, signature.parameters[name], False, False),
            specialize=index not in unspecialized and name not in unspecialized,
        )
        for index, (name, value) in enumerate(hosted.items())
    }

    builder = interpreter.interpreter_builder
    builder.set_grid_dim(*sizes)
    with np.errstate(all="ignore"):
        for program in triton_schedule.programs(sizes, [(s.start, s.stop) for s in _spans]):
            builder.set_grid_idx(*program)
            try:
                body(**arguments)
            except Exception as error:
                raise InterpreterError(_located(error, self.__name__, program)) from error
    if copied:
        copier._restore_args_dev((), (), given, hosted)


def _argument(value: Any, parameter: Any, specialize: bool) -> Any:
    """What the compiled kernel would see for `value`."""
    if parameter.is_constexpr:
        return value
    if isinstance(value, tuple):
        items = [_argument(item, parameter, specialize) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    if specialize and type(value) is int and value == 1 and not parameter.annotation_type:
        return value  # The compiler makes it a constant, which has no `.to`.
    dtype = tl.str_to_ty(parameter.annotation_type or jit.mangle_type(value), None)
    return tl.tensor(getattr(interpreter.interpreter_builder, f"get_{dtype.name}")(value), dtype)


def _tensors(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from _tensors({f"{name}[{i}]": item for i, item in enumerate(value)})
        elif isinstance(value, TensorDescriptor | jit.TensorWrapper):
            yield from _tensors({name: value.base})
        elif hasattr(value, "untyped_storage"):
            yield name, value


def _span(name: str, tensor: Any) -> _Span:
    # The storage and not the view: passing a view for its base address is legitimate.
    storage = tensor.untyped_storage()
    return _Span(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _guarded(access: Callable, verb: str, pointers_at: int, mask_at: int | None) -> Callable:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if verb == "atomic":
            triton_schedule.synchronize()
        pointers = args[pointers_at]
        addresses = pointers.data
        triton_schedule.spend(1 + addresses.size // 2048)
        # A descriptor's mask is a bare array, whose `data` is a buffer.
        mask = None if mask_at is None else np.asarray(args[mask_at].data)
        if mask is not None and not mask.all():
            addresses = addresses[np.broadcast_to(mask, addresses.shape)]
        if _spans and addresses.size:
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            _check_addresses(addresses, width, verb)
        return access(*args, **kwargs)

    return checked


def _check_addresses(addresses: np.ndarray, width: int, verb: str) -> None:
    low, high = int(addresses.min()), int(addresses.max())
    if any(span.start <= low and high + width <= span.stop for span in _spans):
        return
    # One access may still span several tensors, by choosing between pointers.
    outside = np.ones(addresses.shape, dtype=bool)
    for span in _spans:
        outside &= (addresses < span.start) | (addresses + np.uint64(width) > span.stop)
    if not outside.any():
        return
    first = int(addresses.flat[0])
    span = min(_spans, key=lambda span: max(span.start - first, first + width - span.stop, 0))
    element = (int(addresses[outside][0]) - span.start) // width
    count = (span.stop - span.start) // width
    raise OutOfBounds(
        f"{verb} out of bounds at element {element} of {span.name}, whose storage holds {count}"
    )


def _int_to_ptr(value: Any, dtype: Any) -> Any:
    # A table of addresses may point at tensors that the launch never names.
    _spans.clear()
    return interpreter.interpreter_builder.create_bitcast(value, dtype)


def _multiple_of(input: Any, values: Any, **_: Any) -> Any:
    # The compiler takes the promise on trust, and widens loads to addresses that are not aligned.
    if isinstance(input, tl.tensor) and not input.type.is_block():
        divisor = int(values[0] if isinstance(values, list | tuple) else values)
        if (value := input.handle.data.item()) % divisor:
            raise FalsePromise(f"tl.multiple_of promises a multiple of {divisor}, but got {value}")
    return input


def _located(error: Exception, kernel: str, program: tuple[int, ...]) -> str:
    what = str(error) if isinstance(error, OutOfBounds) else f"{type(error).__name__}: {error}"
    message = f"{kernel}, program {program}: {what}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if "interpreter_semantic" in frame.f_globals and not file.startswith(LIBRARY_FOLDERS):
            return f"{Path(file).name}:{line}: {message}: `{linecache.getline(file, line).strip()}`"
    return message
