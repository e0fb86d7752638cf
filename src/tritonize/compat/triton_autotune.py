"""Choose which configuration an autotuned kernel runs, so that each can be checked."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import autotuner
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

COMPILE_ERRORS = (CompilationError, OutOfResources, PTXASError)

__all__ = ["COMPILE_ERRORS", "InterpreterError", "Tuners", "configured", "run_once"]


@dataclasses.dataclass
class Tuners:
    """The autotuned kernels that were launched."""

    configs: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many configurations each has."""
    chosen: list[str] = dataclasses.field(default_factory=list)


def run_once(kernel_call: Callable[[], None], quantiles: Any) -> list[float]:
    """Stands in for the autotuner's timer: every configuration runs, and the first one wins."""
    kernel_call()
    return [0.0] * len(quantiles)


@contextlib.contextmanager
def configured(index: int | dict[str, int] | None) -> Iterator[Tuners]:
    """Run configuration `index`, counted round and round; with None, tune as on a first call.

    A dict gives the index by kernel.
    """
    tuners, original = Tuners(), autotuner.Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuners.configs[tuner.base_fn.__name__] = len(tuner.configs)
        if index is None:
            with mock.patch.dict(vars(tuner), do_bench=run_once, cache={}, cache_results=False):
                result = original(tuner, *args, **kwargs)
                best = tuner.best_config
            tuner.best_config = best
            return result
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        wanted = index.get(tuner.base_fn.__name__, 0) if isinstance(index, dict) else index
        first = wanted % len(configs)
        for left, config in reversed(list(enumerate((configs[first:] + configs[:first])[::-1]))):
            tuner.best_config = config
            if config.pre_hook is not None:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            try:
                result = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            except Exception as error:
                if not (left and _passed_over(error)):
                    raise
            else:
                tuners.chosen.append(", ".join(f"{k}={v}" for k, v in config.kwargs.items()))
                return result

    with mock.patch.object(autotuner.Autotuner, "run", run):
        yield tuners


def _passed_over(error: Exception) -> bool:
    """Whether the autotuner would go on to the next configuration."""
    if isinstance(error, InterpreterError):
        return "static_assert" in str(error)
    return isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)
