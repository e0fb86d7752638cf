"""Pickle kernels as their source functions, for another process to interpret or compile."""

import pkgutil
from typing import Any

import triton
from triton.runtime import autotuner, interpreter, jit

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def reduce_kernel(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` would return for a kernel; None for anything else."""
    if isinstance(value, jit.JITFunction | interpreter.InterpretedFunction):
        function = value.fn
        if (function.__module__ or "").startswith("triton."):
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
        given = value.kwargs if isinstance(value, interpreter.InterpretedFunction) else vars(value)
        options = {name: given.get(name) for name in _JIT_OPTIONS}
        gluon = isinstance(value, jit.JITFunction) and value.is_gluon()
        return _gluon_jit if gluon else _jit, (function, options)
    if isinstance(value, autotuner.Heuristics):
        return autotuner.Heuristics, (value.fn, value.arg_names, value.values)
    if isinstance(value, autotuner.Autotuner):
        options = {
            "configs": value.configs,
            "key": value.keys,
            "reset_to_zero": value.reset_to_zero or None,
            "restore_value": value.restore_value or None,
            "pre_hook": value.pre_hook if value.user_defined_pre_hook else None,
            "post_hook": value.post_hook if value.user_defined_post_hook else None,
            "prune_configs_by": {
                "perf_model": value.perf_model,
                "top_k": value.configs_top_k,
                "early_config_prune": value.early_config_prune,
            },
        }
        return _autotune, (value.fn, options)
    return None


def _jit(function: Any, options: dict[str, Any]) -> Any:
    return triton.jit(function, **options)


def _gluon_jit(function: Any, options: dict[str, Any]) -> Any:
    return pkgutil.resolve_name("triton.experimental.gluon:jit")(function, **options)


def _autotune(kernel: Any, options: dict[str, Any]) -> Any:
    return triton.autotune(**options)(kernel)
