"""Choose, for each call, between a graph that fits it and the function itself."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from tritonize.errors import InputError
from tritonize.replay.arguments import Arguments
from tritonize.replay.graph import Graph

MOST_GRAPHS = 8
_MOST_REMEMBERED = 256


def graphed(fn_or_module: Callable[..., Any], example_inputs: Sequence[Any]) -> "Graphed":
    """A callable that replays the GPU work of `fn_or_module` with one launch.

    It is run once on copies of the examples; a module's buffers and the random state are put back.
    Raises InputError if the call cannot be captured.
    """
    if not callable(fn_or_module):
        raise InputError(
            f"graphed takes a function or a module, not {type(fn_or_module).__name__}."
        )
    if not isinstance(example_inputs, list | tuple):
        raise InputError("example_inputs must be a list or a tuple of arguments, as in (x,).")
    return Graphed(fn_or_module, Arguments.of(tuple(example_inputs), {}))


class Graphed:
    """Arguments unlike any before run as they are. The second such call gets a graph."""

    def __init__(self, function: Callable[..., Any], example: Arguments) -> None:
        self._function, self._lock = function, threading.RLock()
        self._graphs: dict[Hashable, Graph] = {}
        self._written: dict[Hashable, set[int]] = {}
        self._refused: set[Hashable] = set()
        self._warned: set[str] = set()
        owner = getattr(function, "__self__", function)
        self._module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        self._state = _State(self._module)
        key = example.key()
        if not torch.cuda.is_available():
            self._warn("there is no CUDA GPU")
            return
        with torch.cuda.device(_device_of(example)):
            with _undone(self._module):
                written = _watched(function, example.copied())[1]
            graph = self._capture(example, written)
            self._graphs[key, self._state.modes()] = graph

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.cuda.is_available():
            return self._function(*args, **kwargs)
        arguments = Arguments.of(args, kwargs)
        with self._lock, torch.cuda.device(_device_of(arguments)):
            if self._state.has_moved():
                self._graphs.clear()
                self._written.clear()
                self._state = _State(self._module)
            key = arguments.key(), self._state.modes()
            if torch.cuda.is_current_stream_capturing() or key in self._refused:
                return self._function(*args, **kwargs)
            if torch.is_grad_enabled() and any(x.requires_grad for x in arguments.tensors):
                self._warn("an input requires a gradient")
                return self._function(*args, **kwargs)
            graph = self._graphs.get(key) or self._captured(key, arguments)
            if graph and not (graph.written and arguments.share_memory()):
                return graph.replay(arguments.tensors)
            if graph or len(self._graphs) >= MOST_GRAPHS or key in self._refused:
                return self._function(*args, **kwargs)
            if len(self._written) >= _MOST_REMEMBERED:
                self._written.clear()
            result, self._written[key] = _watched(self._function, arguments)
            return result

    def _captured(self, key: Hashable, arguments: Arguments) -> Graph | None:
        if len(self._graphs) >= MOST_GRAPHS:
            self._warn(f"there are already graphs for {MOST_GRAPHS} kinds of call")
        elif key in self._written:
            try:
                self._graphs[key] = self._capture(arguments, self._written.pop(key))
            except InputError as error:
                self._refused.add(key)
                self._warn(f"its capture failed. {error}".rstrip("."))
        return self._graphs.get(key)

    def _capture(self, arguments: Arguments, written: set[int]) -> Graph:
        self._state = _State(self._module)  # With the caches that the call before this one made.
        with self._state.kept():
            return Graph(self._function, arguments, written)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"tritonize.graphed runs a call as it is, since {reason}.", stacklevel=4)


class _State:
    """Where a module's tensors are. A graph holds their addresses."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = list(root.modules())
        # These are the dicts in which a module keeps its children, parameters and buffers.
        tables = [x for module in self._modules for x in vars(module).values() if type(x) is dict]
        self._held: list[tuple[dict, str, Any, int]] = [
            (table, name, item, isinstance(item, torch.Tensor) and _address(item))
            for table in (*tables, *map(vars, self._modules))
            for name, item in table.items()
            if isinstance(item, torch.Tensor | torch.nn.Module)
        ]

    def has_moved(self) -> bool:
        return any(
            table.get(name) is not item or (address and _address(item) != address)
            for table, name, item, address in self._held
        )

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """A capture computes nothing, so a tensor that it leaves in a module holds garbage."""
        contents = [item.data if address else None for *_, item, address in self._held]
        replaced = []
        try:
            yield
        finally:
            for (table, name, item, address), data in zip(self._held, contents, strict=True):
                if data is not None and _address(item) != address:
                    item.data = data
                    replaced.append(name)
                if table.get(name) is not item:
                    table[name] = item
                    replaced.append(name)
        if replaced:
            raise InputError(
                f"Each call replaces the module's `{replaced[0]}`, which a replay would not do. "
                "Update it in place, as `copy_` does, or return the new value."
            )

    def modes(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._modules)


def _address(tensor: Any) -> int:
    has_one = not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return tensor.data_ptr() if has_one else 0


def _device_of(arguments: Arguments) -> torch.device | None:
    devices = {x.device for x in arguments.tensors}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        raise InputError(f"graphed needs every tensor on one CUDA device, but got {found}.")
    return next(iter(devices), None)


def _watched(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, set[int]]:
    """The result, and which tensors changed. A kernel may write one without telling PyTorch."""
    before = arguments.copied().tensors
    result = arguments.given_to(function)
    pairs = enumerate(zip(before, arguments.tensors, strict=True))
    return result, {k for k, (old, new) in pairs if not torch.equal(_bytes(old), _bytes(new))}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)


@contextlib.contextmanager
def _undone(module: torch.nn.Module) -> Iterator[None]:
    lazy = torch.nn.parameter.is_lazy
    saved = [(x, x.clone()) for x in module.buffers() if not lazy(x)]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            yield
    finally:
        with torch.no_grad():
            for buffer, before in saved:
                buffer.copy_(before)
