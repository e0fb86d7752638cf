"""Record the launches that a call makes."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tritonize.compat.triton_capture import as_it_is_now
from tritonize.compat.triton_jit import Specialization, intercepted, specialize


@dataclass(frozen=True, eq=False)
class Launch:
    """One `kernel[grid](...)`."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]
    """Every parameter of the kernel in order, constexprs and defaults included."""
    options: dict[str, Any]
    """The other keywords, such as `num_warps`."""
    positional: int = 0
    """How many arguments had no keyword. It matters for one that is named as Triton's own are."""

    @property
    def name(self) -> str:
        return self.kernel.__name__

    def specialization(self) -> Specialization | None:
        items = list(self.arguments.items())
        args = tuple(value for _, value in items[: self.positional])
        return specialize(self.kernel, dict(items[self.positional :]) | self.options, args)


def record_launches(call: Callable[[], object]) -> list[Launch]:
    """Run `call()` with each `kernel[grid](...)` recorded, not run, and returning None.

    An autotuned kernel gives one launch for each configuration. No GPU or driver is needed. A
    compiled kernel that the caller kept from an earlier launch, and calls directly, is not seen.
    """
    launches = []

    def record(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        launches.append(launch_of(kernel, grid, args, kwargs))

    with intercepted(record, run=False):
        call()
    return launches


def launch_of(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> Launch:
    signature = inspect.signature(kernel.fn)
    options = {key: value for key, value in kwargs.items() if key not in signature.parameters}
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k not in options})
    bound.apply_defaults()
    arguments = {name: as_it_is_now(value) for name, value in bound.arguments.items()}
    return Launch(kernel, grid_of(grid, arguments), arguments, options, len(args))


def grid_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    x, y, z = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    try:
        return operator.index(x), operator.index(y), operator.index(z)
    except TypeError:  # as Triton's own launcher does
        raise TypeError(f"a grid must hold integers, not {(x, y, z)}: use triton.cdiv") from None
