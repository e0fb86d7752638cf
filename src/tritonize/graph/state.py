"""Follow what `forward` reads of its module: tensors, numbers, modes and structure."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tritonize.compat import torch_modules
from tritonize.graph.arguments import Arguments, Hooks
from tritonize.graph.nodes import Input, leaves
from tritonize.graph.refusals import AssignmentError, LazyLayerError
from tritonize.problem.choose import is_identifier
from tritonize.problem.tensors import map_tensors

_INTERNALS = set(vars(nn.Module())) - {"training"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WINDOWED = re.compile(r"(Conv(Transpose)?|MaxPool|AvgPool)[123]d")
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "output_padding")


@contextlib.contextmanager
def watched_state(
    module: nn.Module, arguments: Arguments, assigned: dict[str, torch.Tensor]
) -> Iterator[nn.Module]:
    """A twin of `module`, whose attributes become inputs or assumptions as they are read.

    `assigned` gets, by path, the tensors that take the place of others.
    """
    twin = map_tensors(module, lambda tensor: tensor)
    state = _State(twin, arguments)
    set_attribute = nn.Module.__setattr__

    def assign(part: nn.Module, name: str, item: Any) -> None:
        # `self.total += x` assigns the tensor that it has just updated in place.
        if id(part) not in state.places:
            set_attribute(part, name, item)
        elif torch_modules.is_reparametrizing(sys._getframe(1)) and name in vars(part):
            state.read[id(part), name] = item
        elif isinstance(part, LazyModuleMixin) and part.has_uninitialized_params():
            raise LazyLayerError(state.places[id(part)][0])
        elif state.read.get((id(part), name), part) is not item:
            path = _member(state.places[id(part)][0], name)
            if not state.may_replace(part, name, item):
                raise AssignmentError(path)
            assigned[path] = state.read[id(part), name] = item

    with (
        mock.patch.object(nn.Module, "__getattribute__", lambda part, name: state.get(part, name)),
        mock.patch.object(nn.Module, "__setattr__", assign),
        torch_modules.without_refreshing_weights(),
        mock.patch.object(nn.RNNBase, "flatten_parameters", lambda part: None),
        arguments.configs,
    ):
        yield twin
    for path, constant in arguments.configs.constants().items():
        arguments.fix(constant, path)


class _State:
    def __init__(self, module: nn.Module, arguments: Arguments) -> None:
        self.arguments = arguments
        self.places: dict[int, tuple[str, str]] = {}
        """For each submodule: its path in Python, and its dotted name."""
        self.read: dict[tuple[int, str], Any] = {}
        self._structure: dict[int, list[tuple[str, str, str]]] = {}
        self._tensors: dict[int, tuple[Input, torch.Tensor]] = {}
        """The input as which each was first read, and its stand-in."""
        self._visit(module, "self", "")

    def _visit(self, part: nn.Module, path: str, dotted: str) -> None:
        self.places[id(part)] = path, dotted
        checks = self._structure[id(part)] = []
        if dotted:  # another constructor argument may put another layer here
            kind = type(part).__name__
            checks.append((f"type({path}).__name__ != {kind!r}", path, f"be a {kind}"))
        if isinstance(part, _CONTAINERS):
            checks.append((f"len({path}) != {len(part)}", path, f"have length {len(part)}"))
        is_listed = isinstance(part, nn.Sequential | nn.ModuleList)
        for k, (name, child) in enumerate(vars(part)[torch_modules.CHILDREN].items()):
            where = f"{path}[{k}]" if is_listed else _member(path, name)
            if id(child) in self.places:
                first = self.places[id(child)][0]
                checks.append((f"{where} is not {first}", where, f"be {first}"))
            elif child is not None:
                self._visit(child, where, f"{dotted}.{name}")

    def get(self, part: nn.Module, name: str) -> Any:
        if id(part) not in self.places or name.startswith("__"):
            return object.__getattribute__(part, name)
        for check in self._structure.pop(id(part), ()):
            self.arguments.assume(*check)
        state = object.__getattribute__(part, "__dict__")
        if name in torch_modules.HOOKS:
            self._assume_hooks(part, state)
        if (weights := torch_modules.listed_weights(state, name)) is not None:
            return [self.get(part, each) for each in weights]
        for table in torch_modules.attribute_tables(state):
            if name in table and name not in _INTERNALS:
                if (id(part), name) not in self.read:
                    path, dotted = self.places[id(part)]
                    stand_in, where = table[name], _member(path, name)
                    if _is_geometry(part, name, stand_in):
                        self.arguments.assume(f"{where} != {stand_in}", where, f"be {stand_in}")
                    else:
                        stand_in = self._stand_in(stand_in, where, f"{dotted}.{name}")
                    self.read[id(part), name] = stand_in
                return self.read[id(part), name]
        return object.__getattribute__(part, name)

    def may_replace(self, part: nn.Module, name: str, item: Any) -> bool:
        """Only by its like, so that the next call finds what this one did."""
        freedom, state = self.arguments.freedom, object.__getattribute__(part, "__dict__")
        plain, _, buffers = torch_modules.attribute_tables(state)
        is_tensor = torch.is_tensor(item) and torch.is_tensor((plain | buffers).get(name))
        if freedom.gradients or freedom.guards or not is_tensor or not is_identifier(name):
            return False
        old = self.get(part, name)
        return old.dtype == item.dtype and self.arguments.symbols.decide_alike(
            old.shape, item.shape
        )

    def _assume_hooks(self, part: nn.Module, state: dict[str, Any]) -> None:
        path, dotted = self.places[id(part)]
        count = sum(len(state[name]) for name in torch_modules.HOOKS) + ("forward" in state)
        hooks = Hooks(path=path, count=count)
        if dotted and hooks not in self.arguments.assumptions:
            self.arguments.assumptions.append(hooks)

    def _stand_in(self, item: Any, path: str, wish: str) -> Any:
        arguments = self.arguments
        if not isinstance(item, torch.Tensor):
            return arguments.stand_in(item, path, wish)
        if id(item) not in self._tensors:
            tensor = arguments.stand_in(item, path, wish)
            self._tensors[id(item)] = arguments.inputs[-1], tensor
            return tensor
        first, tensor = self._tensors[id(item)]
        if not arguments.freedom.untied:
            arguments.assume(f"{path} is not {first.path}", path, f"be {first.path}")
            return tensor
        again = arguments.stand_in(item, path, wish)
        arguments.inputs[-1].repeats = first
        return again


def _is_geometry(part: nn.Module, name: str, item: Any) -> bool:
    """Whether a kernel will have it built in anyway, so that one comparison can check it all."""
    if not _WINDOWED.fullmatch(type(part).__name__) or {*map(type, leaves(item))} != {int}:
        return False
    return name in _GEOMETRY or (name, item) == ("groups", 1)


def _member(path: str, name: str) -> str:
    return f"{path}.{name}" if is_identifier(name) else f"getattr({path}, {name!r})"
