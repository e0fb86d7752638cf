"""What to call in a Triton file, and with which inputs."""

import ast
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from tritonize.compat.triton_jit import is_kernel
from tritonize.errors import InputError
from tritonize.problem.choose import INPUT_FUNCTIONS
from tritonize.problem.devices import Device
from tritonize.problem.errors import shown
from tritonize.problem.files import already_imported, import_file
from tritonize.problem.gradients import flagged
from tritonize.problem.load import Problem, load_problem
from tritonize.problem.reading import read_source
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import map_tensors
from tritonize.records.stamp import provenance

_NOT_LAUNCHERS = re.compile(r"main$|test|bench|unit_test|check")


@dataclass(frozen=True, eq=False)
class Subject:
    """A Triton file, imported. Use it inside the `pretending` in which it was loaded."""

    problem: Problem
    module: ModuleType

    @property
    def name(self) -> str:
        return self.problem.name

    def build(self, device: Device = "meta") -> Callable[..., Any]:
        """The function, or a new module on `device`."""
        return self.problem.reference(device)

    def inputs(self, device: Device = "meta", seed: int = 0) -> tuple[Any, ...]:
        return self.problem.inputs(device, seed)

    def inputs_with_gradients(self, device: Device = "meta") -> tuple[Any, ...]:
        """Those that the problem names, or else all. Our own files raise for any other."""
        inputs = self.inputs(device)
        if self.problem.settings.backward or provenance(Path(str(self.module.__file__))) in (
            "ours",
            "edited",
        ):
            return flagged(inputs)
        return flagged(map_tensors(inputs, lambda x: x.detach()))

    def running(self, device: Device = "meta") -> AbstractContextManager[None]:
        """The context in which to call it: what it asks for on CUDA goes to `device`."""
        return self.problem.running(device)


def load_subject(spec: ProblemSpec) -> Subject:
    """Import the file. If it may launch kernels at import, intercept or record around this."""
    return subject_of(spec, import_subject(spec))


def import_subject(
    spec: ProblemSpec, excuse: Callable[[BaseException], bool] | None = None
) -> ModuleType:
    if spec.path is None:
        raise InputError("Only a file can be ported. Save the kernel and its launcher in one.")
    return import_file(spec.path, dict(spec.constants), excuse)


def subject_of(spec: ProblemSpec, module: ModuleType) -> Subject:
    name = spec.name or launcher_name(module)
    if is_kernel(getattr(module, name, None)):
        raise InputError(
            f"{shown(str(module.__file__))}: {name} is a kernel, and does not say how it is "
            "launched. Name the Python function that launches it."
        )
    with already_imported(module):
        return Subject(load_problem(replace(spec, name=name)), module)


def launcher_name(module: ModuleType) -> str:
    """`ModelNew`; else `Model`; else the one that the docstring opens with; else the only one."""
    file = shown(str(module.__file__))
    for name in ("ModelNew", "Model"):
        if hasattr(module, name):
            return name
    found = _launchers(module)
    opening = re.match(r"\s*(\w+):", module.__doc__ or "")
    if opening and _is_plain_callable(getattr(module, opening[1], None)):
        return opening[1]
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"{file}: found no function that launches a Triton kernel. Define one, or name the "
            f"function to call as {file}:NAME."
        )
    raise InputError(
        f"{file}: more than one function launches kernels: {', '.join(found)}. "
        f"Name one, as in {file}:{found[0]}."
    )


def _is_plain_callable(value: object) -> bool:
    is_other_class = inspect.isclass(value) and not hasattr(value, "state_dict")
    return callable(value) and not is_kernel(value) and not is_other_class


def _launchers(module: ModuleType) -> list[str]:
    """The public definitions that lead to a kernel, and that no other such one uses."""
    uses = {
        name: {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} - {name}
        for node in ast.parse(read_source(Path(str(module.__file__)))).body
        for name in _defined(node)
    }
    reaching = {name for name, value in vars(module).items() if is_kernel(value)}
    while more := {name for name in uses if uses[name] & reaching} - reaching:
        reaching |= more
    public = [
        name
        for name in uses
        if not name.startswith("_")
        and name not in INPUT_FUNCTIONS
        and _is_plain_callable(getattr(module, name, None))
    ]
    # Where the kernels are in another module, any public function may be the launcher.
    found = [name for name in public if name in reaching] or public
    found = [name for name in found if not _NOT_LAUNCHERS.match(name)] or found
    return [name for name in found if not any(name in uses[other] for other in found)] or found


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    # As in `attention = Attention.apply`.
    if isinstance(node, ast.Assign) and getattr(node.value, "attr", None) == "apply":
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return []
