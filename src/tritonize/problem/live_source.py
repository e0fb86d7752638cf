"""Recover standalone source for a live module's class, and write its inputs as functions."""

import ast
import builtins
import contextlib
import inspect
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from tritonize.problem.definitions import joined, names_in, statements
from tritonize.problem.devices import building
from tritonize.problem.pickling import importable
from tritonize.problem.spec import Carried
from tritonize.problem.synthetic import UnwritableError, expression, function_source


def live_carried(target: Any, inputs: Sequence[Any], gradients: bool = False) -> Carried:
    """With `gradients`, `get_inputs()` keeps each tensor's `requires_grad`."""
    found, base, functions = _Definitions(), "", []
    # An argument of the user's own type cannot be written: the file then has no get_inputs().
    with contextlib.suppress(UnwritableError):
        items = [expression(item, gradients=gradients) for item in inputs]
        functions.append(function_source("get_inputs", items))
    if isinstance(target, torch.nn.Module):
        base = type(target).__name__
        try:
            found.define(base, type(target))
        except UnwritableError:
            # ModelNew overrides forward, so it still works on the state of the live module.
            found, base = _Definitions(), "torch.nn.Module"
        else:
            with contextlib.suppress(UnwritableError):
                arguments = [expression(item, tensors=False) for item in _init_args(target)]
                functions.append(function_source("get_init_inputs", arguments))
    model, text = joined(found.texts), joined(functions)
    imports = set(found.imports)
    if base.startswith("torch.") or any("torch" in s.uses for s in statements(model + text)):
        imports.add("import torch")
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    everything = statements("\n".join([*ordered, model, text]))
    return Carried(ordered, model, text, {name for s in everything for name in s.defines}, base)


def live_definition(function: FunctionType) -> str:
    """Its source, with the imports and globals that it uses, as far as they can be recovered."""
    found = _Definitions()
    try:
        text, scope = _source_of(function)
    except UnwritableError:
        return ""
    found.bound[function.__name__] = function
    for name in sorted(names_in(ast.parse(text).body[0])[1] & scope.keys()):
        with contextlib.suppress(UnwritableError):
            found.define(name, scope[name])
    return joined([*found.imports, *found.texts, text])


@dataclass
class _Definitions:
    """Statements that bind names to the values that they have in the running program."""

    imports: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    bound: dict[str, Any] = field(default_factory=dict)

    def define(self, name: str, value: Any) -> None:
        if name in self.bound:
            if self.bound[name] is not value:
                raise UnwritableError(name)
            return
        self.bound[name] = value
        if statement := _import_of(name, value):
            self.imports.append(statement)
        elif isinstance(value, type | FunctionType):
            text, scope = _source_of(value)
            node = ast.parse(text).body[0]
            if getattr(node, "name", None) != name:
                raise UnwritableError(name)
            for used in sorted(names_in(node)[1]):
                if used in scope:
                    self.define(used, scope[used])
                elif not hasattr(builtins, used) and used != "__class__":
                    raise UnwritableError(used)
            self.texts.append(text)
        else:
            self.texts.append(f"{name} = {expression(value, tensors=False)}")


def _import_of(name: str, value: Any) -> str | None:
    if isinstance(value, ModuleType):
        home, _, last = value.__name__.rpartition(".")
        if not importable(value.__name__):
            raise UnwritableError(name)
        if last == name:
            return f"from {home} import {name}" if home else f"import {name}"
        return f"import {value.__name__} as {name}"
    module, own = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not module or not own or not importable(module):
        return None
    parts = module.split(".")
    # The shortest path is the public one: torch.nn, not torch.nn.modules.normalization.
    for home in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        if getattr(sys.modules.get(home), own, None) is value:
            return f"from {home} import {own}" + f" as {name}" * (name != own)
    return None


def _source_of(value: type | FunctionType) -> tuple[str, dict[str, Any]]:
    """The definition's text, and the names that were in scope there.

    `inspect.getsource` cannot find a class typed in a notebook, but its methods know their lines.
    """
    members = vars(value).values() if isinstance(value, type) else [value]
    unwrapped = (inspect.unwrap(member) for member in members if callable(member))
    functions = [
        function
        for function in unwrapped
        if isinstance(function, FunctionType)
        and function.__code__.co_qualname.split(".")[-1 - isinstance(value, type) :][0]
        == value.__name__
    ]
    try:
        code = functions[0].__code__
        lines = inspect.findsource(code)[0]
        first, node = next(
            (first, node)
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__
            for first in [min(part.lineno for part in [node, *node.decorator_list])]
            if first <= code.co_firstlineno <= (node.end_lineno or 0)
        )
        text = textwrap.dedent("".join(lines[first - 1 : node.end_lineno]))
        ast.parse(text)
    except (IndexError, OSError, SyntaxError, StopIteration):
        raise UnwritableError(value.__name__) from None

    scope = {base.__name__: base for base in getattr(value, "__bases__", ())}
    scope |= functions[0].__globals__
    for function in functions:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                scope[name] = cell.cell_contents
    scope.pop("__class__", None)
    return text, scope | {value.__name__: value}


def _init_args(module: torch.nn.Module) -> list[Any]:
    """Constructor arguments, read from the attributes of the same names, that rebuild `module`."""
    cls = type(module)
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    known = {"dtype": None if dtype == torch.float32 else dtype}
    args: list[Any] = []
    needed = 0
    for name, parameter in list(inspect.signature(cls.__init__).parameters.items())[1:]:
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            break
        value = getattr(module, name, known.get(name, parameter.default))
        if isinstance(parameter.default, bool) and not isinstance(value, bool):
            value = value is not None  # `bias=True` is kept as a parameter, or as None
        is_default = type(value) is type(parameter.default) and value == parameter.default
        expression(value, tensors=False)
        args.append(value)
        needed = needed if is_default else len(args)
    try:
        with building("meta", seed=0):
            same = _outline(cls(*args[:needed])) == _outline(module)
    except Exception:
        same = False
    if not same:
        raise UnwritableError(cls.__name__)
    return args[:needed]


def _outline(module: torch.nn.Module) -> list[Any]:
    """All that tells two modules apart, except the values in their tensors and their mode."""
    outline: list[Any] = [
        (name, tensor.shape, tensor.dtype)
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]
    ]
    for path, part in module.named_modules():
        outline.append((path, type(part)))
        for name, value in vars(part).items():
            if name != "training" and isinstance(value, int | float | str | tuple):
                outline.append((name, value))
    return outline
