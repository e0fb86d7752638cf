"""Stand symbolic tensors and numbers in for the example's arguments and a module's state."""

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tritonize.errors import InputError
from tritonize.graph.configs import Configs
from tritonize.graph.memory import Root, Slot
from tritonize.graph.names import Names
from tritonize.graph.nodes import Assumption, Input, Value
from tritonize.graph.phrasing import Place
from tritonize.graph.recorder import Recorder, layout_of
from tritonize.graph.sizes import number


@dataclass(frozen=True)
class Guards:
    """What the caller itself checks before every call, as Dynamo does."""

    device: torch.device
    varying: Mapping[str, str]
    """The sizes and numbers that may change, by path. Sizes with the same label are equal."""


class Guarded(Assumption):
    """One that the caller's guards already see to."""


@dataclass(frozen=True)
class Hooks(Assumption):
    """A submodule that is called has as many hooks as capture saw."""

    broken: str = ""
    statement: str = "No submodule may gain or lose a hook"
    path: str = ""
    count: int = 0


@dataclass(frozen=True)
class Freedom:
    """What a capture tries to leave open."""

    sizes: bool = True
    scalars: bool = True
    batch_of_one: bool = False
    """Whether a first dimension of size 1 is taken for a batch, and not for broadcasting."""
    gradients: bool = False
    """Whether autograd follows the tensors that require a gradient in the example."""
    untied: bool = True
    """Whether a tensor that a module holds twice is two inputs, which may then differ."""
    short_selections: bool = True
    """Whether `x[mask]` may be shorter than a slice of it. Neither can then be written to."""
    guards: Guards | None = None
    """With these, only what they let vary is left open."""

    def may_vary(self, path: str) -> bool:
        return self.guards is None or path in self.guards.varying


class Arguments:
    def __init__(self, recorder: Recorder, device: torch.device, freedom: Freedom) -> None:
        self.recorder = recorder
        self.symbols = recorder.symbols
        self.device = device
        self.freedom = freedom
        self.inputs: list[Input] = []
        self.roots: list[Root] = []
        self.tensors: dict[Value, torch.Tensor] = {}
        self.assumptions: list[Assumption] = []
        self.configs = Configs()
        self._sizes: dict[str, Any] = {}

    def call(self, function: Callable[..., Any], example: tuple[Any, ...]) -> tuple[list, dict]:
        """The arguments for `function`. Those that the example leaves out take their defaults."""
        bound = signature_of(function).bind(*example)
        bound.apply_defaults()
        self.symbols.names.taken.update(bound.arguments)
        for name, item in bound.arguments.items():
            bound.arguments[name] = self.stand_in(item, name, name)
        return list(bound.args), bound.kwargs

    def stand_in(self, item: Any, path: str, wish: str) -> Any:
        if isinstance(item, torch.Tensor):
            return self._tensor(item, path, self._name(path, wish))
        if isinstance(item, dict):
            self.assume(
                f"list({path}) != {list(item)!r}",
                path,
                f"have the keys {list(item)}, in this order",
            )
            parts = {k: self.stand_in(v, f"{path}[{k!r}]", f"{wish}_{k}") for k, v in item.items()}
            return type(item)(parts)
        if isinstance(item, list | tuple):
            self._fix_length(item, path)
            items = [self.stand_in(v, f"{path}[{k}]", f"{wish}{k}") for k, v in enumerate(item)]
            return item._make(items) if hasattr(item, "_make") else type(item)(items)
        is_free = self.freedom.scalars and self.freedom.may_vary(path)
        if type(item) in (int, float) and is_free and abs(item) < 2**62:
            name = self._name(path, wish)
            symbolic = self.symbols.new(name, Place(path, name), item, item, is_size=False)
            self.inputs.append(Input(path, name, self.symbols.of(symbolic)))
            return symbolic
        self.fix(item, path)
        return self.configs.watched(item, path) if _is_state(path) else item

    def writes_to_a_tie(self) -> bool:
        """Whether an input is changed that in the example is one tensor with another."""
        tied = {x.value for item in self.inputs if item.repeats for x in (item, item.repeats)}
        return any(root.writes and root.initial in tied for root in self.roots)

    def fix(self, item: Any, path: str) -> None:
        """Assume that it stays as it is, as far as a file can tell."""
        if isinstance(item, list | tuple):
            self._fix_length(item, path)
            for k, part in enumerate(item):
                self.fix(part, f"{path}[{k}]")
        elif isinstance(item, enum.Enum) and _is_state(path):
            self.assume(f"getattr({path}, 'name', None) != {item.name!r}", path, f"be {item.name}")
        elif item is None:
            self.assume(f"{path} is not None", path, "be None")
        elif isinstance(item, bool):
            self.assume(f"not {path}" if item else path, path, f"be {item}")
        elif isinstance(item, int | float | complex | str | torch.dtype):
            text = repr(item) if isinstance(item, str | torch.dtype) else number(item)
            differs = f"{path} != {text}" if item == item else f"{path} == {path}"
            self.assume(differs, path, f"be {text}")
        elif _is_state(path) and (own := getattr(item, "__name__", None)):
            self.assume(f"getattr({path}, '__name__', None) != {own!r}", path, f"be {own}")
        elif not isinstance(item, torch.device) and not _is_state(path):
            raise InputError(
                f"The argument {path} is a {type(item).__name__}. Arguments may be tensors, "
                "numbers, strings, None, and tuples, lists and dicts of those."
            )

    def _fix_length(self, items: list | tuple, path: str) -> None:
        self.assume(f"len({path}) != {len(items)}", path, f"have length {len(items)}")

    def _name(self, path: str, wish: str) -> str:
        usable = path.isidentifier() and Names().fresh(path) == path
        return path if usable else self.symbols.names.fresh(wish)

    def assume(self, broken: str, path: str, must: str) -> None:
        self.assumptions.append(self._kind(path)(broken, f"{path} must {must}"))

    def _kind(self, path: str) -> type[Assumption]:
        return Assumption if self.freedom.may_vary(path) else Guarded

    def _size(self, wish: str, where: Place, size: int) -> Any:
        guards = self.freedom.guards
        label = guards.varying[where.path] if guards else where.path
        if label in self._sizes:
            first, symbolic = self._sizes[label]
            broken, found = f"{where.code} != {first.code}", (where.code, first.code)
            self.assumptions.append(Guarded(broken, f"{where.path} must be {first.path}", found))
            return symbolic
        name = self.symbols.names.fresh(wish)
        symbolic = self.symbols.new(name, where, size, max(size, 2), is_size=True)
        self._sizes[label] = where, symbolic
        return symbolic

    def _tensor(self, example: torch.Tensor, path: str, name: str) -> torch.Tensor:
        is_sparse = _is_csr_matrix(example)
        if is_sparse:  # A dense tensor stands in for it, and the recorder watches its uses.
            steps = [example.shape[1], 1]
        elif example.layout != torch.strided or example.is_nested or example.is_quantized:
            raise InputError(
                f"{path} is not a dense tensor. Beside those, the compiler takes only CSR matrices "
                "of float32 or float64."
            )
        else:
            steps = list(example.stride())
        shape: list[Any] = []
        for dim, size in enumerate(example.shape):
            where = Place(f"{path}.shape[{dim}]", f"{name}.shape[{dim}]")
            is_batch = size == 1 and dim == 0 and self.freedom.batch_of_one
            is_batch &= not _is_state(path)
            if self.freedom.sizes and (size > 1 or is_batch) and self.freedom.may_vary(where.path):
                shape.append(self._size(f"{name}_dim{dim}", where, size))
            else:
                shape.append(size)
                statement = f"{where.path} must be {size}"
                self.assumptions.append(
                    self._kind(where.path)(f"{where.code} != {size}", statement, (where.code,))
                )
        order = layout_of(list(example.shape), steps)
        strides, stride = [1] * len(shape), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * shape[dim]
        tensor = self.recorder.world.tensor(shape, strides, example.dtype, self.device)
        tensor.requires_grad_(self.freedom.gradients and example.requires_grad)
        value = self.recorder.describe(tensor)
        self.tensors[value] = tensor
        value.name, value.origin, value.is_sparse = name, None, is_sparse
        ordered = [(example.shape[dim], steps[dim]) for dim in reversed(order)]
        self.inputs.append(Input(path, name, value, dense=_has_no_gaps(ordered)))
        self.roots.append(Root(value, tracked=True, initial=value))
        self.recorder.bind(tensor, Slot(self.roots[-1]))
        return tensor


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a built-in, such as torch.relu
        return inspect.signature(lambda *args: None)


def _is_csr_matrix(tensor: torch.Tensor) -> bool:
    is_matrix = tensor.layout == torch.sparse_csr and tensor.ndim == 2
    return is_matrix and tensor.dtype in (torch.float32, torch.float64)


def _is_state(path: str) -> bool:
    return path.removeprefix("getattr(").startswith(("self.", "self[", "self,"))


def _has_no_gaps(inner_first: list[tuple[int, int]]) -> bool:
    expected = 1
    for size, stride in inner_first:
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
