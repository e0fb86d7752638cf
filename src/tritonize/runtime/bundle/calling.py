"""A loaded bundle: match each call with a recorded one, and replay that."""

import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import driver
from .choice import Choice, choose
from .errors import BundleError
from .manifest import Json
from .replay import Replay
from .signature import describe, differences, leaves, quick_key

_MOST_KEYS = 4096
_MOST_SHAPES_SHOWN = 4


class Bundle:
    """Call it as you would the function or module that it was built from."""

    def __init__(self, manifest: Json, files: dict[str, bytes], state: Any, ptx: bool) -> None:
        driver.bindings()
        self.name: str = manifest["name"]
        self._manifest, self._files, self._state = manifest, files, state
        self._parameters: list[str] = manifest["parameters"]
        self._ptx = ptx or os.environ.get("CUDA_FORCE_PTX_JIT") == "1"
        self._reads_autocast = any(call["autocast"] for call in manifest["calls"])
        self._readers = [self._reader(name) for name in manifest["state"]]
        # A state dict holds no settings such as `eps`, but it may hold a weight that was None.
        wanted = dict.fromkeys(name for call in manifest["calls"] for name in call["settings"])
        self._settings = [name for name in wanted if _has(state, name)]
        self._setting_readers = [self._reader(name) for name in self._settings]
        self._replays: dict[tuple, Replay] = {}

    def __repr__(self) -> str:
        held = ", ".join(f"{each['target']} {each['kind']}" for each in self._manifest["variants"])
        return f"<bundle of {self.name}: {held}>"

    def picked(self, device: torch.device | str | int | None = None) -> Choice:
        """Which binaries run on `device`, by default the current one."""
        named = driver.current_device() if device is None else torch.device(device)
        if not driver.is_gpu(named):
            raise BundleError(f"A bundle runs on an NVIDIA GPU, not on {named}.")
        return choose(self._manifest["variants"], _gpu(named).abilities, self._ptx)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # there is nothing here that it could trace
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if kwargs or len(args) != len(self._parameters):
            args = self._bound(args, kwargs)
        if self._readers:
            args = (*args, *[read(self._state) for read in self._readers])
        if forward_ad._current_level >= 0:
            raise BundleError("A bundle cannot carry the tangents of forward-mode autograd.")
        tensors: list[torch.Tensor] = []
        addresses: list[int] = []
        try:
            key: tuple = quick_key(args, tensors, addresses)
        except RuntimeError:  # a tensor with no address or no strides
            self._described(args)
            raise
        if not tensors:
            key = (key, driver.current_device())
        if self._reads_autocast:
            key = (key, _autocast())
        if self._settings:
            key = (key, *[_setting(read(self._state)) for read in self._setting_readers])
        replay = self._replays.get(key)
        if replay is None:
            if len(self._replays) >= _MOST_KEYS:
                self._replays.clear()
            replay = self._replays[key] = self._prepare(args)
        return replay.run(tensors, addresses)

    def _reader(self, name: str) -> Callable[[Any], Any]:
        if self._state is None:
            raise BundleError(
                f"{self.name} needs its weights ({', '.join(self._manifest['state'])}), and a "
                "bundle holds none. Pass a module or a state dict: load_bundle(path, state)."
            )
        if not _has(self._state, name):
            raise BundleError(f"The state has no {name}, which {self.name} reads.")
        is_dict = isinstance(self._state, Mapping)
        return operator.itemgetter(name) if is_dict else operator.attrgetter(name)

    def _bound(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        rest = self._parameters[len(args) :]
        if len(args) > len(self._parameters) or set(kwargs) != set(rest):
            given = [*self._parameters[: len(args)], *kwargs]
            given += ["one more"] * (len(args) - len(self._parameters))
            raise BundleError(
                f"{self.name} was bundled with the arguments ({', '.join(self._parameters)}), "
                f"not ({', '.join(given)})."
            )
        return (*args, *(kwargs[name] for name in rest))

    def _named(self, args: tuple) -> dict[str, Any]:
        names = [*self._parameters, *(f"self.{name}" for name in self._manifest["state"])]
        return dict(leaves(zip(names, args, strict=True)))

    def _described(self, args: tuple) -> Json:
        return {name: describe(name, value) for name, value in self._named(args).items()}

    def _prepare(self, args: tuple) -> Replay:
        index = self._match(self._described(args))
        tensors = {n: x for n, x in self._named(args).items() if isinstance(x, torch.Tensor)}
        device = _common_device(tensors)
        variant = self.picked(device).variant
        kernels = [(kernel, self._files[kernel["file"]]) for kernel in variant["kernels"]]
        call, program = self._manifest["calls"][index], variant["programs"][index]
        return Replay(list(tensors), call, program, kernels, _gpu(device), device)

    def _match(self, found: Json) -> int:
        """Which recorded call this is."""
        found = found | {"torch.autocast": _autocast()}
        for name, read in zip(self._settings, self._setting_readers, strict=True):
            found[f"self.{name}"] = _setting(read(self._state))
        misses = []
        for index, call in enumerate(self._manifest["calls"]):
            wanted = call["takes"] | {f"self.{n}": text for n, text in call["settings"].items()}
            if call["autocast"]:
                wanted["torch.autocast"] = call["autocast"]
            misses.append(differences(wanted, found))
            if not misses[-1]:
                return index
        fewest = min(map(len, misses))
        nearest = dict.fromkeys("; ".join(each) for each in misses if len(each) == fewest)
        shown = ". Or ".join(list(nearest)[:_MOST_SHAPES_SHOWN])
        raise BundleError(
            f"{self.name} was not bundled for this call: {shown}. "
            "To take it, build the bundle with such an --input or --sweep."
        )


def _has(state: Any, name: str) -> bool:
    if isinstance(state, Mapping):
        return name in state
    try:
        functools.reduce(getattr, name.split("."), state)
    except AttributeError:
        return False
    return state is not None


def _setting(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _autocast() -> str:
    if not torch.is_autocast_enabled("cuda"):
        return "off"
    return str(torch.get_autocast_dtype("cuda")).removeprefix("torch.")


def _gpu(device: torch.device) -> driver.Gpu:
    index = driver.current_device().index if device.index is None else device.index
    return driver.open_gpu(index)


def _common_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    devices = {name: x.device for name, x in tensors.items()}
    if not devices:
        return driver.current_device()
    first = next(iter(devices))
    for name, device in devices.items():
        if not driver.is_gpu(device):
            raise BundleError(f"{name} must be on an NVIDIA GPU, not on {device}.")
        if device != devices[first]:
            raise BundleError(f"{name} must be on {devices[first]}, as {first} is, not {device}.")
    return devices[first]
