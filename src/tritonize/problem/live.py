"""Problems that come from a running program: a notebook, a script, a test."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tritonize.compat import torch_modules
from tritonize.errors import InputError
from tritonize.problem.files import remember_source
from tritonize.problem.live_source import live_carried
from tritonize.problem.pickling import Pickler
from tritonize.problem.spec import Live, ProblemSpec, Settings

M = TypeVar("M", bound=torch.nn.Module)

_ADVICE = "Pass isolate=False to work in this process, where nothing is pickled."


def live_spec(
    target: Callable[..., Any],
    example_inputs: Any,
    settings: Settings | None = None,
    isolate: bool = True,
) -> ProblemSpec:
    """The problem of calling `target(*example_inputs)`. One tensor may stand for a list of one."""
    if isinstance(target, type):
        raise InputError(f"{target.__name__} is a class. Pass an instance: {target.__name__}(...).")
    if not callable(target):
        raise InputError(f"Expected a function or a torch.nn.Module, not {type(target).__name__}.")
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, list | tuple):
        raise InputError(
            f"The example inputs are a {type(example_inputs).__name__}. "
            "Pass a list or tuple with one item for each argument."
        )
    settings = settings or Settings()
    live = Live(
        target, tuple(example_inputs), live_carried(target, example_inputs, settings.backward)
    )
    return ProblemSpec(live=_pickled(live) if isolate else live, settings=settings)


def _pickled(live: Live) -> bytes:
    """Two pickles in a row: the problem, then the sources that no file holds."""
    file = io.BytesIO()
    pickler = Pickler(file)
    try:
        pickler.dump(live)
    except Exception as error:
        raise InputError(
            f"The callable and its inputs cannot be sent to a worker process: {error}. {_ADVICE}"
        ) from error
    pickle.dump(pickler.sources(), file)
    return file.getvalue()


def open_live(spec: ProblemSpec) -> Live:
    """The callable and inputs of a spec from `live_spec`."""
    assert spec.live is not None
    if isinstance(spec.live, Live):
        return spec.live
    file = io.BytesIO(spec.live)
    try:
        live: Live = pickle.load(file)
    except Exception as error:
        raise InputError(
            "The callable and its inputs cannot be rebuilt in a worker process: "
            f"{type(error).__name__}: {error}. {_ADVICE}"
        ) from error
    for name, text in pickle.load(file).items():
        remember_source(name, text)
    return live


def require_replaceable(module: torch.nn.Module) -> None:
    """A subclass with a new `forward` must be able to take its place."""
    if torch_modules.is_compiled(module):
        raise InputError(
            "This module is compiled, scripted or traced. Pass the plain module that it came from."
        )
    if "forward" in vars(module):
        raise InputError(
            "This module has `forward` as an attribute, which would hide the generated one. "
            "Define it as a method of the class."
        )


def adopt(cls: type[M], module: torch.nn.Module) -> M:
    """An instance of `cls` that shares all the state of `module`. No constructor runs.

    The two have one `__dict__`, so `eval()`, `to()` or a new parameter on either shows in both.
    """
    twin = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
