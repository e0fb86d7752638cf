"""Load a reference with its example inputs, and a candidate to set against it."""

import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from tritonize.compat.torch_defaults import default_device_setting
from tritonize.errors import InputError
from tritonize.problem.choose import INPUT_FUNCTIONS, choose_reference, name_of
from tritonize.problem.devices import Device, building, running
from tritonize.problem.errors import shown, user_error
from tritonize.problem.files import import_file
from tritonize.problem.gradients import flagged, nothing_to_differentiate, sources
from tritonize.problem.grammar import TensorInput, parse_input
from tritonize.problem.live import adopt, open_live
from tritonize.problem.spec import Carried, ProblemSpec, Settings
from tritonize.problem.synthetic import stated_inputs
from tritonize.problem.tensors import copied, tensors_in

__all__ = [
    "Problem",
    "build_candidate",
    "import_file",
    "load_problem",
    "renamed_state",
]

T = TypeVar("T")
Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Problem:
    """A reference, loaded. It holds the user's code, so it stays in the process that loaded it."""

    spec: ProblemSpec
    name: str
    """The name of the function or class: always an identifier."""
    target: Any
    """The function, the module's class, or a live module."""
    example: Arguments
    """The example's arguments, with meta tensors in place of tensors."""
    inputs: Callable[[Device, int], Arguments] = field(repr=False)
    """`inputs(device, seed)`: the example's arguments, in new memory at every call."""
    init_args: Arguments = ()
    make_inputs: Callable[..., Arguments] | None = None
    """`make_inputs(seed, device="cpu")`, where the file has rules of its own for inputs."""
    ranges: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For an integer argument, by position, the `low <= value < high` that `--input` stated."""
    default_device: bool = False
    """Whether the reference needs `running` to say where its new tensors go."""
    carried: Carried | None = field(default=None, repr=False)
    """Set for a live problem. Read it through `carried_source`."""

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def is_module(self) -> bool:
        return isinstance(self.target, torch.nn.Module | type)

    def reference(self, device: Device = "cpu", seed: int = 0) -> Callable[..., Any]:
        """The function, or a new module on `device`: seeded, or a copy of the live one."""
        if not self.is_module:
            return self.target
        if isinstance(self.target, type):
            module = _construct(self.target, self.init_args, device, seed)
        else:
            module = copied(self.target, device)
        return module.eval() if self.settings.eval else module

    def running(self, device: Device) -> AbstractContextManager[None]:
        """The context in which to call the reference or a candidate on `device`."""
        return running(device, self.settings, self.default_device)


def load_problem(spec: ProblemSpec) -> Problem:
    """Run the user's file, or unpickle their callable. Bad input raises InputError."""
    problem = _load_file(spec) if spec.live is None else _load_live(spec)
    _check_arity(problem)
    return _with_gradients(problem) if spec.settings.backward else problem


def _with_gradients(problem: Problem) -> Problem:
    """From here on, `requires_grad` says which arguments get gradients."""
    example = flagged(problem.example)
    if not sources(lambda: None, example) and not sources(problem.reference("meta"), ()):
        why = "has no floating-point input, and no parameter that requires a gradient"
        raise nothing_to_differentiate(problem.name, why)

    def inputs(device: Device = "cpu", seed: int = 0) -> Arguments:
        return flagged(problem.inputs(device, seed))

    return dataclasses.replace(problem, example=example, inputs=inputs)


def _load_live(spec: ProblemSpec) -> Problem:
    live = open_live(spec)

    def inputs(device: Device = "cpu", seed: int = 0) -> Arguments:
        return copied(live.inputs, device)

    return Problem(
        spec,
        name_of(live.target),
        live.target,
        example=copied(live.inputs, "meta"),
        inputs=inputs,
        default_device=not tensors_in(live.inputs),
        carried=live.carried,
    )


def _load_file(spec: ProblemSpec) -> Problem:
    assert spec.path is not None
    generator = torch.get_rng_state()
    module, sets_device = _import_reference(spec.path, dict(spec.constants))
    name, target = choose_reference(module, spec.name)
    if isinstance(target, torch.nn.Module) and not torch.equal(torch.get_rng_state(), generator):
        with building("cpu", 0):  # Each process must find the same weights.
            module, sets_device = _import_reference(spec.path, dict(spec.constants))
        name, target = choose_reference(module, spec.name)
    for function in INPUT_FUNCTIONS:
        if hasattr(module, function) and not callable(getattr(module, function)):
            raise InputError(
                f"{shown(spec.path)}: {function} is not a function. "
                "Make it one that returns a list of arguments."
            )

    make_inputs = None
    if rules := getattr(module, "make_inputs", None):

        def make_inputs(seed: int, device: Device = "cpu") -> Arguments:
            return _arguments(rules, "make_inputs(seed)", (seed,), device, seed)

    stated = [parse_input(text) for text in spec.inputs]
    if stated:
        source = functools.partial(_arguments, stated_inputs(stated), "building --input", ())
    elif hasattr(module, "get_inputs"):
        source = functools.partial(_arguments, module.get_inputs, "get_inputs()", ())
    elif rules:
        source = functools.partial(_arguments, rules, "make_inputs(seed)", (0,))
    else:
        raise InputError(
            f"{shown(spec.path)}: no example inputs for {name}. Add a get_inputs() that returns "
            "a list of arguments, or give each with --input, as in --input 'f32[4096,1024]'."
        )

    def inputs(device: Device = "cpu", seed: int = 0) -> Arguments:
        return source(device, seed)

    example = inputs("meta")
    return Problem(
        spec,
        name,
        target,
        example,
        inputs,
        init_args=_init_args(module, name, target) if isinstance(target, type) else (),
        make_inputs=make_inputs,
        ranges={
            position: (int(item.range[0]), int(item.range[1]))
            for position, item in enumerate(stated)
            if isinstance(item, TensorInput) and item.is_integer and item.range
        },
        default_device=sets_device or not tensors_in(example),
    )


def _import_reference(path: Path, constants: dict[str, int]) -> tuple[ModuleType, bool]:
    """The module, and whether it set a default device, which is undone."""
    setting, device = default_device_setting(), torch.get_default_device()
    try:
        return import_file(path, constants), default_device_setting() is not setting
    finally:
        if default_device_setting() is not setting:
            torch.set_default_device(None if setting is None else device)


def _build(make: Callable[[], T], device: Device, seed: int) -> T:
    """`make()` with its tensors on `device`: made there if the code allows, else moved there."""
    kind = torch.device(device).type
    try:
        with building(device, seed):
            value = make()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if kind == "cpu" or _is_refused_by_a_layer(error):
            raise
        # The code reads a tensor's values, or uses NumPy or a CPU generator.
        with building("cpu", seed):
            value = make()
    misplaced = any(tensor.device.type != kind for tensor in tensors_in(value))
    return copied(value, device) if misplaced else value


def _is_refused_by_a_layer(error: Exception) -> bool:
    """It would be on the CPU too, after all earlier layers had been filled with random numbers."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    return isinstance(error, ValueError) and module.startswith("torch.nn.modules.")


def _arguments(
    function: Callable[..., Any], doing: str, args: Arguments, device: Device, seed: int
) -> Arguments:
    try:
        value = _build(lambda: function(*args), device, seed)
        if _has_globals_with_tensors(function):
            value = copied(value, device)
    except (Exception, SystemExit) as error:
        advice = "Fix it so that it returns a list of arguments."
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
            advice = "Use smaller example inputs."
        raise user_error(error, doing, advice) from error
    if isinstance(value, torch.Tensor):
        return (value,)
    if not isinstance(value, list | tuple):
        raise InputError(
            f"{_place(function)}{doing} returned {type(value).__name__}. "
            "Return a list with one item for each argument."
        )
    return tuple(value)


def _has_globals_with_tensors(function: Callable[..., Any]) -> bool:
    """Such a function may return the same tensor twice, after a reference has changed it."""
    names = getattr(function, "__globals__", {})
    return bool(tensors_in([value for name, value in names.items() if name != "__builtins__"]))


def _init_args(module: ModuleType, name: str, cls: type) -> Arguments:
    args: Arguments = ()
    if hasattr(module, "get_init_inputs"):
        args = _arguments(module.get_init_inputs, "get_init_inputs()", (), "cpu", 0)
    constructor = inspect.getattr_static(cls, "__init__")
    if mismatch := _mismatch(constructor, (None, *args)):
        raise InputError(
            f"{_place(constructor)}{name} cannot be built from {len(args)} arguments: {mismatch}. "
            "Return the constructor's arguments from get_init_inputs()."
        )
    return args


def _check_arity(problem: Problem) -> None:
    function, args = problem.target, problem.example
    if problem.is_module:
        function = function.forward
        args = (None, *args) if isinstance(problem.target, type) else args
    if mismatch := _mismatch(function, args):
        count = len(problem.example)
        raise InputError(
            f"{_place(function)}{problem.name} does not take the example's {count} "
            f"argument{'s' * (count != 1)}: {mismatch}. Give one example input for each argument."
        )


def _mismatch(function: Callable[..., Any], args: Arguments) -> str | None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args)
    except TypeError as error:
        return str(error)
    return None


def _place(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{shown(code.co_filename)}:{code.co_firstlineno}: " if code else ""


def _construct(cls: type, args: Arguments, device: Device, seed: int) -> torch.nn.Module:
    def make() -> torch.nn.Module:
        return cls(*copied(args, torch.get_default_device()))

    try:
        return _build(make, device, seed)
    except (Exception, SystemExit) as error:
        advice = "Fix the constructor, or the arguments that get_init_inputs() returns."
        raise user_error(error, f"building {cls.__name__}", advice) from error


def build_candidate(
    target: Any, where: str, problem: Problem, reference: Callable[..., Any], device: Device
) -> Callable[..., Any]:
    """The function, or the module with a copy of the state of `reference`. `where` is its file."""
    if isinstance(target, torch.nn.Module):
        module = copied(target, device)
    elif not isinstance(target, type):
        return target
    elif isinstance(problem.target, torch.nn.Module):
        assert isinstance(reference, torch.nn.Module)
        return adopt(target, copied(reference, device))  # its constructor's arguments are unknown
    else:
        module = _construct(target, problem.init_args, device, seed=0)
    if isinstance(reference, torch.nn.Module):
        try:
            _copy_state(reference, module)
        except RuntimeError as error:
            raise InputError(
                f"{where}: {name_of(target)} cannot take the state of {problem.name}. "
                f"{' '.join(str(error).split())} Give its parameters and buffers the same names "
                "and shapes."
            ) from error
    return module


def renamed_state(reference: torch.nn.Module, module: torch.nn.Module) -> dict[str, str]:
    """The reference's name for each tensor that `module` names otherwise; empty if in doubt."""
    states = module.state_dict(), reference.state_dict()
    ours, theirs = (
        {n: (x.shape, x.dtype) for n, x in one.items() if n not in other and torch.is_tensor(x)}
        for one, other in (states, states[::-1])
    )
    if list(ours.values()) == list(theirs.values()):
        return dict(zip(ours, theirs, strict=True))
    by_form = {form: name for name, form in theirs.items()}
    if len(ours) == len(theirs) == len(by_form) and set(ours.values()) == by_form.keys():
        return {name: by_form[form] for name, form in ours.items()}
    return {}


def _copy_state(reference: torch.nn.Module, module: torch.nn.Module) -> None:
    names = {theirs: ours for ours, theirs in renamed_state(reference, module).items()}
    state = reference.state_dict()
    module.load_state_dict({names.get(n, n): x for n, x in state.items()} if names else state)
    module.train(reference.training)
    parts = dict(module.named_modules())
    for path, original in reference.named_modules():
        if path not in parts:
            continue
        parts[path].training = original.training
        # Plain tensor attributes and non-persistent buffers are state too, and may be random.
        for name, tensor in [*vars(original).items(), *original.named_buffers(recurse=False)]:
            twin = getattr(parts[path], name, None)
            if (
                isinstance(tensor, torch.Tensor)
                and isinstance(twin, torch.Tensor)
                and (twin.shape, twin.dtype) == (tensor.shape, tensor.dtype)
                and 0 not in twin.stride()
            ):
                twin.detach().copy_(tensor.detach())
