"""Decide which function or class of a file is meant."""

import functools
import inspect
import keyword
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tritonize.errors import InputError
from tritonize.problem.errors import shown
from tritonize.records.stamp import provenance

INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs", "make_inputs")


def choose_reference(module: ModuleType, name: str | None) -> tuple[str, Any]:
    """The named definition; else `Model`; else the only public function or module class."""
    if name is None:
        name = "Model" if hasattr(module, "Model") else _only_definition(module)
    return name, _definition(module, name)


def choose_candidate(module: ModuleType, name: str | None, reference: str, is_module: bool) -> Any:
    """The named definition; else `ModelNew`, or the function of the reference's name."""
    if name is None:
        expected = ["ModelNew"] if is_module else [reference, "ModelNew"]
        name = next((name for name in expected if hasattr(module, name)), expected[0])
    return _definition(module, name)


def is_identifier(name: str) -> bool:
    """Whether it may follow a dot."""
    return name.isidentifier() and not keyword.iskeyword(name)


def name_of(target: Any) -> str:
    """An identifier for a live callable."""
    while isinstance(target, functools.partial):
        target = target.func
    name = getattr(target, "__name__", type(target).__name__)
    return name if is_identifier(name) else "function"


def _definition(module: ModuleType, name: str) -> Any:
    file = shown(str(module.__file__))
    if not hasattr(module, name):
        if _is_generated(module):
            raise InputError(
                f"{file} is a generated file, and has no {name}. "
                "Give it together with the reference that it was generated from."
            )
        found = _definitions(module)
        advice = f"Define it, or name another as {file}:NAME"
        advice += f" (the file has {', '.join(found)})." if found else "."
        raise InputError(f"{file}: there is no {name}. {advice}")
    value = getattr(module, name)
    if not callable(value) or (isinstance(value, type) and not issubclass(value, torch.nn.Module)):
        raise InputError(
            f"{file}: {name} is neither a function nor a torch.nn.Module. "
            f"Make it one, or name another as {file}:NAME."
        )
    if isinstance(value, type) and _cannot_be_called(value):
        raise InputError(f"{file}: {name} has no forward method. Define forward(self, ...).")
    return value


def _cannot_be_called(cls: type[torch.nn.Module]) -> bool:
    inherited = cls.forward is torch.nn.Module.forward and cls.__call__ is torch.nn.Module.__call__
    # A constructor may assign `self.forward`.
    names = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())
    return inherited and "forward" not in names


def _only_definition(module: ModuleType) -> str:
    file, found = shown(str(module.__file__)), _definitions(module)
    if len(found) > 1 and "main" in found:
        found.remove("main")
    if not found:
        raise InputError(
            f"{file}: found nothing to run. Define a function, or a torch.nn.Module named Model."
        )
    if len(found) > 1 and _is_generated(module):
        raise InputError(
            f"{file} is a generated file. Give the PyTorch code here, and the Triton file after it "
            f"where one is taken; or name a function, as {file}:NAME."
        )
    if len(found) > 1:
        raise InputError(
            f"{file}: more than one definition could be meant: {', '.join(found)}. "
            f"Name one, as in {file}:{found[-1]}."
        )
    return found[0]


def _is_generated(module: ModuleType) -> bool:
    return provenance(Path(str(module.__file__))) in ("ours", "edited")


def _definitions(module: ModuleType) -> list[str]:
    """The public functions and module classes that the file defines itself."""
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and name not in INPUT_FUNCTIONS
        and getattr(value, "__module__", None) == module.__name__
        and (
            issubclass(value, torch.nn.Module)
            if isinstance(value, type)
            else inspect.isfunction(inspect.unwrap(value))
        )
    ]
