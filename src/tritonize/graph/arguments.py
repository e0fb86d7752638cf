"""Stand symbolic tensors and numbers in for the example's arguments and a module's state."""

import contextlib
import inspect
import keyword
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from tritonize.errors import InputError
from tritonize.graph.memory import Root, Slot
from tritonize.graph.names import Names
from tritonize.graph.nodes import Assumption, Input
from tritonize.graph.recorder import Recorder, layout_of
from tritonize.graph.sizes import number
from tritonize.graph.symbols import Place
from tritonize.problem.tensors import map_tensors

_MODULE_INTERNALS = set(vars(torch.nn.Module())) - {"training"}


@dataclass(frozen=True)
class Freedom:
    """What a capture tries to leave open."""

    sizes: bool = True
    scalars: bool = True
    batch_of_one: bool = False
    """Whether a first dimension of size 1 is taken for a batch, and not for broadcasting."""


class Arguments:
    def __init__(self, recorder: Recorder, device: torch.device, freedom: Freedom) -> None:
        self.recorder = recorder
        self.symbols = recorder.symbols
        self.device = device
        self.freedom = freedom
        self.inputs: list[Input] = []
        self.roots: list[Root] = []
        self.assumptions: list[Assumption] = []

    def call(self, function: Callable[..., Any], example: tuple[Any, ...]) -> tuple[list, dict]:
        """The arguments for `function`. Those that the example leaves out take their defaults."""
        bound = signature_of(function).bind(*example)
        bound.apply_defaults()
        self.symbols.names.taken.update(bound.arguments)
        for name, item in bound.arguments.items():
            bound.arguments[name] = self._item(item, name, name)
        return list(bound.args), bound.kwargs

    @contextlib.contextmanager
    def state(self, module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """A twin of `module` whose attributes become inputs as they are read."""
        twin = map_tensors(module, lambda tensor: tensor)
        paths = {id(part): name for name, part in twin.named_modules()}
        read: dict[tuple[int, str], Any] = {}
        shared: dict[int, Any] = {}

        def lookup(part: torch.nn.Module, name: str) -> Any:
            state = object.__getattribute__(part, "__dict__")
            if id(part) not in paths or name in _MODULE_INTERNALS:
                return object.__getattribute__(part, name)
            for table in (state, state["_parameters"], state["_buffers"]):
                if name in table and not callable(item := table[name]):
                    if (id(part), name) not in read:
                        dotted = f"{paths[id(part)]}.{name}"
                        new = shared.get(id(item))
                        new = self._item(item, _path(dotted), dotted) if new is None else new
                        read[id(part), name] = new
                        if isinstance(item, torch.Tensor):
                            shared[id(item)] = new
                    return read[id(part), name]
            return object.__getattribute__(part, name)

        def assign(part: torch.nn.Module, name: str, item: Any) -> None:
            # `self.total += x` assigns the tensor that it has just updated in place.
            if id(part) not in paths:
                set_attribute(part, name, item)
            elif read.get((id(part), name), part) is not item:
                raise TypeError(f"it assigns to self.{name}, and only in-place updates are kept")

        set_attribute = torch.nn.Module.__setattr__
        with (
            mock.patch.object(torch.nn.Module, "__getattribute__", lookup),
            mock.patch.object(torch.nn.Module, "__setattr__", assign),
        ):
            yield twin

    def _item(self, item: Any, path: str, wish: str) -> Any:
        if isinstance(item, torch.Tensor):
            return self._tensor(item, path, self._name(path, wish))
        if isinstance(item, dict):
            self._assume(f"{path}.keys() != set({list(item)!r})", path, f"have keys {list(item)}")
            parts = {k: self._item(v, f"{path}[{k!r}]", f"{wish}_{k}") for k, v in item.items()}
            return type(item)(parts)
        if isinstance(item, list | tuple):
            self._assume(f"len({path}) != {len(item)}", path, f"have length {len(item)}")
            items = [self._item(v, f"{path}[{k}]", f"{wish}{k}") for k, v in enumerate(item)]
            return item._make(items) if hasattr(item, "_make") else type(item)(items)
        if type(item) in (int, float) and self.freedom.scalars and abs(item) < 2**62:
            name = self._name(path, wish)
            symbolic = self.symbols.new(name, Place(path, name), item, item, is_size=False)
            self.inputs.append(Input(path, name, self.symbols.of(symbolic)))
            return symbolic
        if item is None:
            self._assume(f"{path} is not None", path, "be None")
        elif isinstance(item, bool):
            self._assume(f"not {path}" if item else path, path, f"be {item}")
        elif isinstance(item, int | float | complex | str | torch.dtype):
            text = repr(item) if isinstance(item, str | torch.dtype) else number(item)
            differs = f"{path} != {text}" if item == item else f"{path} == {path}"
            self._assume(differs, path, f"be {text}")
        elif not isinstance(item, torch.device) and not path.startswith("self."):
            raise InputError(
                f"The argument {path} is a {type(item).__name__}. Arguments may be tensors, "
                "numbers, strings, None, and tuples, lists and dicts of those."
            )
        return item

    def _name(self, path: str, wish: str) -> str:
        usable = path.isidentifier() and Names().fresh(path) == path
        return path if usable else self.symbols.names.fresh(wish)

    def _assume(self, broken: str, path: str, must: str) -> None:
        self.assumptions.append(Assumption(broken, f"{path} must {must}"))

    def _tensor(self, example: torch.Tensor, path: str, name: str) -> torch.Tensor:
        if example.layout != torch.strided or example.is_nested or example.is_quantized:
            raise InputError(f"{path} is not a dense tensor, and the compiler takes only those.")
        shape: list[Any] = []
        for dim, size in enumerate(example.shape):
            where = Place(f"{path}.shape[{dim}]", f"{name}.shape[{dim}]")
            is_batch = size == 1 and dim == 0 and self.freedom.batch_of_one
            is_batch &= not path.startswith("self.")
            if self.freedom.sizes and (size > 1 or is_batch):
                symbol = self.symbols.names.fresh(f"{name}_dim{dim}")
                shape.append(self.symbols.new(symbol, where, size, max(size, 2), is_size=True))
            else:
                shape.append(size)
                statement = f"{where.path} must be {size}"
                self.assumptions.append(
                    Assumption(f"{where.code} != {size}", statement, (where.code,))
                )
        order = layout_of(list(example.shape), list(example.stride()))
        strides, stride = [1] * len(shape), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * shape[dim]
        tensor = self.recorder.world.tensor(shape, strides, example.dtype, self.device)
        value = self.recorder.describe(tensor)
        value.name, value.origin = name, None
        ordered = [(example.shape[dim], example.stride(dim)) for dim in reversed(order)]
        self.inputs.append(Input(path, name, value, dense=_is_dense(ordered)))
        self.roots.append(Root(value, tracked=True, initial=value))
        self.recorder.bind(tensor, Slot(self.roots[-1]))
        return tensor


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a built-in, such as torch.relu
        return inspect.signature(lambda *args: None)


def _is_dense(inner_first: list[tuple[int, int]]) -> bool:
    expected = 1
    for size, stride in inner_first:
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _path(dotted: str) -> str:
    path = "self"
    for name in filter(None, dotted.split(".")):
        plain = name.isidentifier() and not keyword.iskeyword(name)
        path += f".{name}" if plain else f".__getattr__({name!r})"
    return path
