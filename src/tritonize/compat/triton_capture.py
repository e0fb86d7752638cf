"""See each launch with the way that led to it, so that it can be made again with other settings."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import triton
import triton.testing
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import _allocation, autotuner, jit
from triton.runtime.errors import OutOfResources, PTXASError

_tunings = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A call of `run` on a kernel, or on the heuristics around it."""

    runner: Any
    args: tuple
    kwargs: dict[str, Any]
    grid: Any
    warmup: bool = False
    pre_hook: Callable[[dict[str, Any]], None] | None = None
    tuning: int | None = None
    """Shared by the configurations of one autotuned launch."""
    tuned: tuple[str, ...] = ()
    """The names that the autotuner set."""
    has_allocator: bool = dataclasses.field(
        default_factory=lambda: (
            not isinstance(_allocation._allocator.get(), _allocation.NullAllocator)
        )
    )

    def changed(self, changes: dict[str, Any]) -> "Call":
        names = self.runner.arg_names[: len(self.args)]
        args = tuple(changes.get(name, arg) for name, arg in zip(names, self.args, strict=True))
        kwargs = self.kwargs | {name: changes[name] for name in changes if name not in names}
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def snapshot(self) -> "Call":
        kwargs = {name: as_it_is_now(value) for name, value in self.kwargs.items()}
        return dataclasses.replace(self, args=tuple(map(as_it_is_now, self.args)), kwargs=kwargs)

    def make(self) -> Any:
        if self.pre_hook is not None:
            self.pre_hook(dict(zip(self.runner.arg_names, self.args, strict=False)) | self.kwargs)
        return self.runner.run(*self.args, grid=self.grid, warmup=self.warmup, **self.kwargs)


class CompiledStandIn:
    """The base of what takes a compiled kernel's place. Launchers ask that to load itself."""

    DRIVER_HANDLE = "packed_metadata"
    """Launchers that find this after an ordinary launch go on to call the driver themselves."""

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *args: object) -> None:
        pass


def as_it_is_now(value: Any) -> Any:
    """A copy of a tensor descriptor, which the next configuration's hook will resize in place."""
    if not (dataclasses.is_dataclass(type(value)) and hasattr(value, "block_shape")):
        return value
    value = copy.copy(value)
    value.block_shape = copy.copy(value.block_shape)
    return value


@contextlib.contextmanager
def capturing(listener: Callable[[Call, Call], Any]) -> Iterator[None]:
    """In place of each launch or warm-up, `listener(call of the kernel, call that led to it)`.

    An autotuned kernel is called with each of its configurations.
    """
    origins: list[Call] = []
    run_kernel, run_heuristics = jit.JITFunction.run, autotuner.Heuristics.run

    def through(origin: Call, go: Callable[[], Any]) -> Any:
        origins.append(origin)
        try:
            return go()
        finally:
            origins.pop()

    def kernel_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if "_do_compile" in vars(kernel):  # It is being specialised.
            return run_kernel(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        call = Call(kernel, args, kwargs, grid, warmup).snapshot()
        tuned = [origin for origin in origins if origin.tuning is not None]
        return listener(call, [*tuned, *origins, call][0].snapshot())

    def heuristics_run(runner: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return through(
            Call(runner, args, kwargs, grid, warmup),
            lambda: run_heuristics(runner, *args, grid=grid, warmup=warmup, **kwargs),
        )

    def tuner_run(tuner: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs, tuning, results = tuner.configs, next(_tunings), []
        if len(configs) > 1:
            configs = list(tuner.prune_configs({"grid": grid, "warmup": warmup, **kwargs}))
        for config in configs:
            settings = dict(**kwargs, **config.all_kwargs())
            call = Call(
                tuner.fn, args, settings, grid, warmup, config.pre_hook, tuning, (*config.kwargs,)
            )
            results.append(through(call, call.make))
            tuner.best_config = config
        tuner.nargs = None
        return results[-1]

    with (
        mock.patch.object(jit.JITFunction, "run", kernel_run),
        mock.patch.object(autotuner.Heuristics, "run", heuristics_run),
        mock.patch.object(autotuner.Autotuner, "run", tuner_run),
    ):
        yield


@contextlib.contextmanager
def without_benchmarks() -> Iterator[None]:
    """A timed function is called once, and a whole `perf_report` not at all."""

    def once(function: Callable[[], object], *args: object, **options: Any) -> Any:
        function()
        quantiles = options.get("quantiles") or ()
        return [1.0] * len(quantiles) if len(quantiles) > 1 else 1.0

    with (
        mock.patch.multiple(triton.testing, do_bench=once, do_bench_cudagraph=once),
        mock.patch.object(triton.testing.Mark, "run", lambda *args, **kwargs: None),
    ):
        yield


def autotuner_passes_over(error: BaseException) -> bool:
    return isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)


def jit_function(value: object) -> Any:
    """The `@triton.jit` function under `autotune` and `heuristics`; None for anything else."""
    while isinstance(value, autotuner.Autotuner | autotuner.Heuristics):
        value = value.fn
    return value if isinstance(value, jit.JITFunction) else None


def constexpr_names(kernel: Any) -> list[str]:
    return [parameter.name for parameter in kernel.params if parameter.is_constexpr]
