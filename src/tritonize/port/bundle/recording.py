"""Run a call on meta tensors, and note each step that a replay has to repeat."""

import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from tritonize.compat import triton_binaries
from tritonize.compat.torch_custom_ops import real_bodies
from tritonize.compat.torch_tensors import version
from tritonize.compat.triton_autotune import configured
from tritonize.compat.triton_capture import Call, CompiledStandIn, capturing
from tritonize.errors import InputError
from tritonize.launches.binary import binary_of
from tritonize.launches.capture import Captured
from tritonize.launches.record import Launch, launch_of
from tritonize.port.bundle.buffers import Buffers, state_of
from tritonize.port.bundle.torch_work import HostView, TorchWork
from tritonize.port.subject import Subject
from tritonize.problem.errors import user_error
from tritonize.problem.tensors import tensors_in
from tritonize.runtime.bundle import BundleError
from tritonize.runtime.bundle.manifest import Json
from tritonize.runtime.bundle.signature import SCALARS, describe, leaves
from tritonize.targets import Target

_SHIFT_BYTES = 32
"""Keeps a made-up address at an odd multiple of 16."""


@dataclass(frozen=True, eq=False)
class Recording:
    call: Json
    """What the call takes, as the manifest says it."""
    buffers: Buffers
    steps: list[Json]
    """A launch's step only describes it: its parameters are laid out once it is compiled."""
    launches: list[Launch]
    returns: Json
    changed: list[str]
    """The arguments whose version counters went up."""
    autotuned: list[str]


def fingerprint(step: Json) -> str:
    return json.dumps(step, sort_keys=True)


class Recorder:
    """Records one example, as often as it is asked to."""

    def __init__(self, subject: Subject, gpu: Target) -> None:
        self._gpu = gpu
        self._subject, self._target, self._args = subject, subject.build(), subject.inputs()
        self.parameters = _parameter_names(self._target, len(self._args))
        named = [*zip(self.parameters, self._args, strict=True), *state_of(self._target).items()]
        self._leaves = dict(leaves(named))
        try:
            self._takes = {name: describe(name, value) for name, value in self._leaves.items()}
        except BundleError as error:
            raise InputError(str(error)) from None
        self._count = 0

    def record(self, misfits: Mapping[str, str]) -> Recording:
        """A launch whose fingerprint is in `misfits` fails, so that an autotuner moves on."""
        given = {name: x for name, x in self._leaves.items() if isinstance(x, torch.Tensor)}
        self._count += 1
        buffers, versions = Buffers(given, self._count), {n: version(x) for n, x in given.items()}
        steps: list[Json] = []
        launches: list[Launch] = []

        def listen(call: Call, origin: Call) -> _WarmedUp | None:
            if call.warmup:
                return _WarmedUp(call, self._gpu, listen)
            launch = launch_of(call.runner, call.grid, call.args, call.kwargs)
            if min(launch.grid) > 0:
                step = _described(launch, buffers)
                if reason := misfits.get(fingerprint(step)):
                    raise triton_binaries.DoesNotFit(reason)
                steps.append(step)
                launches.append(launch)
            return None

        work = TorchWork(buffers, steps)

        @contextlib.contextmanager
        def watched() -> Iterator[None]:
            with self._subject.running(), torch.no_grad(), HostView(buffers, work), work:
                yield

        with contextlib.ExitStack() as stack:
            stack.enter_context(capturing(listen))
            stack.enter_context(real_bodies(watched))
            tuners = stack.enter_context(configured(0))
            settings = stack.enter_context(_settings_read(self._target))
            asked = mock.patch.object(torch, "is_autocast_enabled", wraps=torch.is_autocast_enabled)
            autocast_asked = stack.enter_context(asked)
            try:
                with watched():
                    result = self._target(*self._args)
            except triton_binaries.DoesNotFit:
                raise
            except (Exception, SystemExit) as error:
                advice = "It has to run on tensors that hold no values."
                doing = f"recording {self._subject.name}"
                raise work.refusal or user_error(error, doing, advice) from error
        if work.refusal:
            raise work.refusal
        for name, tensor in state_of(self._target).items():
            if given.get(name, tensor) is not tensor:
                raise InputError(f"the call assigns to {name}. Update it in place.")
        autocast = self._subject.problem.settings.autocast or "off"
        call = {
            "takes": self._takes,
            "aliases": buffers.aliases,
            "settings": settings,
            "autocast": autocast if autocast_asked.called else None,
        }
        changed = [name for name, tensor in given.items() if version(tensor) != versions[name]]
        autotuned = [name for name, count in tuners.configs.items() if count > 1]
        return Recording(call, buffers, steps, launches, buffers.result(result), changed, autotuned)

    def require_movable(self, recording: Recording, misfits: Mapping[str, str]) -> None:
        """The loader takes an argument wherever it lies in its storage, so that must not matter."""
        tensors = {id(x): x for x in tensors_in(self._args)}.values()

        def shift(count: int) -> None:
            with torch.no_grad():
                for x in tensors:
                    start = x.storage_offset() + count // x.element_size()
                    x.set_(x.untyped_storage(), start, x.shape, x.stride())

        shift(_SHIFT_BYTES)
        try:
            with contextlib.suppress(InputError, triton_binaries.DoesNotFit):
                moved = self.record(misfits)
                if (moved.steps, moved.returns) == (recording.steps, recording.returns):
                    return
        finally:
            shift(-_SHIFT_BYTES)
        raise InputError(
            "the call depends on where an argument lies in its storage, as storage_offset() and "
            "as_strided with a fixed offset do, and a bundle would repeat the example's place. "
            "Count from the tensor's first element."
        )


def require_repeatable(first: Recording, second: Recording) -> None:
    """Two recordings differ in their addresses, random numbers and counters, and in no more."""
    for one, other in zip(first.steps, second.steps, strict=False):
        if one["op"] == other["op"] == "launch" and one["kernel"] == other["kernel"]:
            for name, value in one["arguments"].items():
                if value != other["arguments"].get(name):
                    raise InputError(
                        f"the argument {name} of {one['kernel']} changes from call to call, as "
                        "data_ptr(), a random number or a counter does, and a bundle would repeat "
                        "one value. Pass a tensor to the kernel in its place."
                    )
    if (first.steps, first.returns, first.call) != (second.steps, second.returns, second.call):
        raise InputError(
            "a second call with the same arguments does other things than the first, and a bundle "
            "would repeat one of them. Keep no state between calls."
        )


class _WarmedUp(CompiledStandIn):
    """What `kernel.warmup` returns: launchers read its registers, and then launch it themselves."""

    def __init__(self, call: Call, target: Target, listen: Callable[[Call, Call], object]) -> None:
        self._call, self._listen = call, listen
        self._launch = launch_of(call.runner, (1,), call.args, call.kwargs)
        compiled = Captured(self._launch, call, call).specialized(target).compile()
        binary = binary_of(compiled, target)
        self.metadata = compiled.metadata
        self.n_regs, self.n_spills = binary.registers, binary.spill_bytes // 4

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            rest = dict(list(self._launch.arguments.items())[len(args) :])
            call = Call(self._call.runner, args, rest | self._launch.options, grid)
            self._listen(call, call)

        return launch


def _described(launch: Launch, buffers: Buffers) -> Json:
    def plain(name: str, value: Any) -> Any:
        value = triton_binaries.unwrapped(value)
        if isinstance(value, torch.Tensor):
            return buffers.view(value, f"the argument {name} of {launch.name}")
        if triton_binaries.is_descriptor(value):
            return [plain(name, part) for part in vars(value).values()]
        if isinstance(value, tuple | list):
            return [plain(name, part) for part in value]
        return getattr(value, "__name__", None) or repr(value)

    values = launch.arguments | launch.options
    arguments = {name: plain(name, value) for name, value in values.items()}
    grid = [int(count) for count in launch.grid]
    return {"op": "launch", "kernel": launch.name, "grid": grid, "arguments": arguments}


def _parameter_names(target: Callable[..., Any], count: int) -> list[str]:
    function = target.forward if isinstance(target, torch.nn.Module) else target
    names: list[str] = []
    rest = "args"
    with contextlib.suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind < parameter.VAR_POSITIONAL:
                names.append(parameter.name)
    return [*names, *(f"{rest}[{k}]" for k in range(count))][:count]


@contextlib.contextmanager
def _settings_read(target: Callable[..., Any]) -> Iterator[dict[str, str]]:
    """The plain attributes of a module that the call reads, such as `eps` and `training`."""
    parts = target.named_modules() if isinstance(target, torch.nn.Module) else ()
    paths = {id(part): path for path, part in parts}
    read: dict[str, str] = {}

    def attribute(module: torch.nn.Module, name: str) -> Any:
        try:
            value = object.__getattribute__(module, name)
        except AttributeError:  # A parameter, a buffer or a part, any of which may be None.
            value = module.__getattr__(name)
        items = value if type(value) in (tuple, list) else [value]
        is_plain = not name.startswith("_") and all(type(item) in SCALARS for item in items)
        if is_plain and id(module) in paths:
            read.setdefault(f"{paths[id(module)]}.{name}".removeprefix("."), repr(value))
        return value

    with mock.patch.object(torch.nn.Module, "__getattribute__", attribute):
        yield read
