"""Build a call from a recipe, make it, and note all that it did. Both sides use this."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from tritonize.problem.devices import building
from tritonize.problem.gradients import gradients_of
from tritonize.problem.load import Problem
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import copied, map_tensors, pieces
from tritonize.verify.state import attributes
from tritonize.verify.trees import leaves, named_leaves, rebuilt
from tritonize.verify.trial import Recipe, Trial

Change = Callable[[torch.Tensor], torch.Tensor]

_MOST_DRAWN = 1_000_003
"""A longer cotangent repeats, since the host would take seconds to draw it. A prime."""
_any_gradients: Any = functools.partial(torch.autograd.grad, allow_unused=True)


class CotangentChanged(Exception):
    """A backward pass wrote into the gradient that it was given."""


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    names: list[str]
    renamed: dict[str, str] = field(default_factory=dict)
    """The reference's names for a module's tensors, where they differ."""
    stated: frozenset[str] | None = None
    """Under `--backward`, the inputs that get gradients. Otherwise any may be asked for one."""
    loose: tuple[str, ...] = ()
    """As in `Recipe`."""

    def inputs(self) -> dict[str, torch.Tensor]:
        """The tensors that the call may read or change: arguments, parameters and buffers."""
        named = [
            pair
            for name, arg in zip(self.names, self.args, strict=False)
            for pair in named_leaves(arg, name)
        ]
        if isinstance(self.function, torch.nn.Module):
            state = self.function.state_dict(keep_vars=True) | self.loose_tensors()
            named += [
                (f"self.{self.renamed.get(name, name)}", value) for name, value in state.items()
            ]
        return {name: value for name, value in named if isinstance(value, torch.Tensor)}

    def loose_tensors(self) -> dict[str, torch.Tensor]:
        held = attributes(self.function) if self.loose else {}
        return {name: held[name] for name in self.loose if name in held}

    def mapped(self, change: Change) -> "Call":
        return self._with(lambda parts: map_tensors(parts, change))

    def copy(self, device: str) -> "Call":
        return self._with(lambda parts: copied(parts, device))

    def _with(self, change: Callable[[Any], Any]) -> "Call":
        function, flat = change((self.function, leaves(self.args)))
        return dataclasses.replace(self, function=function, args=rebuilt(self.args, flat))


@dataclass
class Observation:
    """What a call gave and did."""

    kinds: dict[str, str] = field(default_factory=dict)
    """For each leaf of the result: its dtype and shape, or what else it is."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """The leaves of the result, the inputs that changed, and the gradients."""
    aliases: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a result's leaf and an input or earlier leaf whose memory it shares."""
    counted: set[str] = field(default_factory=set)
    """The inputs whose version counter moved."""
    samples: dict[str, torch.Tensor] = field(default_factory=dict)
    """Where the reference is random: a part of each value from each of several calls."""


def argument_names(problem: Problem) -> list[str]:
    function = problem.target.forward if problem.is_module else problem.target
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    plain = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    plain = plain[isinstance(problem.target, type) :]
    return [plain[i] if i < len(plain) else f"arg{i}" for i in range(len(problem.example))]


def resized(problem: Problem, recipe: Recipe) -> Problem:
    if recipe.init_args is None:
        return problem
    return dataclasses.replace(problem, init_args=recipe.init_args)


def build(problem: Problem, recipe: Recipe, device: str, place: Change | None = None) -> Call:
    """The reference with a trial's arguments. `place` moves each new tensor to where it belongs."""
    trial = recipe.trial
    # Small inputs are drawn on the CPU, so that a seed means the same with and without a GPU.
    origin = device if recipe.large or device == "meta" else "cpu"
    if trial.values == "make_inputs":
        assert problem.make_inputs is not None
        args = problem.make_inputs(trial.seed, origin)
    elif trial.values == "example":
        args = problem.inputs(origin, trial.seed)
    else:
        args = _generated(problem, recipe, origin, device, place)
    if trial.values in ("make_inputs", "example"):
        flat = leaves(args) if origin == device else copied(leaves(args), device)
        if problem.settings.backward:  # The trial says whether gradients are asked for.
            flat = map_tensors(flat, torch.Tensor.detach)
        args = rebuilt(args, map_tensors(flat, place) if place else flat)

    reference = resized(problem, recipe).reference(origin, 0 if trial.as_built else trial.seed)
    if isinstance(reference, torch.nn.Module):
        if device != "meta" and not trial.as_built:
            _randomize(reference, torch.Generator(origin).manual_seed(trial.seed + 1))
        reference = reference if origin == device else copied(reference, device)
        if trial.other_mode:
            reference.train(not reference.training)
    call = Call(reference, tuple(args), argument_names(problem), loose=recipe.loose)
    if problem.settings.backward:
        example = Call(reference, problem.example, call.names).inputs()
        call.stated = frozenset(name for name, x in example.items() if x.requires_grad)
    return call


def _randomize(module: torch.nn.Module, generator: torch.Generator) -> None:
    """Ones and zeros hide skipped work. Signs are kept, so that a variance stays positive.

    A buffer that is not constant is left alone: a kernel may rely on the form of a mask or table.
    """
    parameters = dict(module.named_parameters())
    for name, value in module.state_dict().items():
        if not (isinstance(value, torch.Tensor) and is_dense(value) and value.is_floating_point()):
            continue
        wide = value.float() if value.itemsize < 4 else value
        if (
            value.numel()
            and 0 not in value.stride()
            and (name in parameters or wide.min() == wide.max())
        ):
            for part, old in zip(pieces(value), pieces(wide), strict=True):
                noise = torch.rand(part.shape, generator=generator, device=value.device) - 0.5
                part.copy_(torch.where(old == 0, noise, old * (1 + noise)))


def _generated(
    problem: Problem, recipe: Recipe, origin: str, device: str, place: Change | None
) -> tuple[Any, ...]:
    scope: dict[str, Any] = {"torch": torch}
    with building(origin, recipe.trial.seed):
        exec(recipe.fill, scope)
    for name in dict.fromkeys(recipe.names.values()):
        scope[name] = scope[name].to(device)
        if place:
            scope[name] = place(scope[name])
    exec(recipe.views, scope)
    flat = leaves(problem.example)
    if any(isinstance(x, torch.Tensor) and i not in recipe.names for i, x in enumerate(flat)):
        flat = leaves(problem.inputs(device, recipe.trial.seed))
    for index, name in recipe.names.items():
        flat[index] = scope[name]
    for index, value in recipe.scalars.items():
        flat[index] = value
    return rebuilt(problem.example, flat)


def differentiable(call: Call, trial: Trial) -> tuple[Call, dict[str, torch.Tensor]]:
    """The call with gradients asked of the inputs that the trial names; and those inputs."""
    module = call.function if isinstance(call.function, torch.nn.Module) else torch.nn.Module()
    buffers = {id(buffer) for buffer in (*module.buffers(), *call.loose_tensors().values())}
    chosen, place = {}, 0
    for name, tensor in call.inputs().items():
        able = inexact(tensor) and tensor.layout == torch.strided and id(tensor) not in buffers
        able &= call.stated is None or name in call.stated
        if tensor.is_leaf:
            tensor.requires_grad_(trial.gradients and able and place != trial.frozen)
        place += able
        if tensor.requires_grad:
            chosen[name] = tensor
    return call, chosen


def observe(
    result: Any, inputs: dict[str, torch.Tensor], with_devices: bool = False
) -> Observation:
    """`with_devices` is for trials in which both sides run on the GPU."""
    seen = Observation()
    earlier = dict(inputs)
    for name, leaf in named_leaves(result, "result"):
        if isinstance(leaf, torch.Tensor):
            layout = "" if leaf.layout == torch.strided else f" {leaf.layout}"
            plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
            subclass = "" if plain else f" of class {type(leaf).__name__}"
            seen.kinds[name] = f"{spelled(leaf.dtype, leaf.shape)}{layout}{subclass}"
            seen.kinds[name] += f" on {leaf.device.type}" * with_devices
            seen.values[name] = dense(leaf) if plain else torch.empty(0)
            seen.aliases |= {(name, other) for other, t in earlier.items() if _shares(leaf, t)}
            earlier[name] = leaf
        elif isinstance(leaf, bool | int | float | complex):
            kind = next(kind for kind in _NUMBERS if isinstance(leaf, kind))
            seen.kinds[name] = f"a Python {kind.__name__}"
            seen.values[name] = dense(torch.tensor(leaf, dtype=_NUMBERS[kind], device="cpu"))
        else:
            plain = leaf is None or isinstance(leaf, str | torch.dtype)
            seen.kinds[name] = repr(leaf) if plain else f"a {type(leaf).__name__}"
    return seen


_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def backward(
    result: Any, wanted: dict[str, torch.Tensor], recipe: Recipe, required: bool = False
) -> dict[str, torch.Tensor]:
    """The gradients for a seeded cotangent, whose values every dtype holds exactly.

    `required` is the problem's `backward`.
    """
    # From NumPy, which the modes that change torch's precision do not reach.
    generator = numpy.random.default_rng(recipe.trial.seed)
    outputs, cotangents = [], []
    for output in leaves(result):
        if not (isinstance(output, torch.Tensor) and inexact(output)):
            continue
        shape, count = output.shape[::-1], output.numel()
        if required and output.is_meta:
            noise = output.new_empty(shape)
        elif required and count > _MOST_DRAWN:
            noise = torch.from_numpy(generator.integers(-63, 64, _MOST_DRAWN) / 32)
            noise = noise.to(output.device, output.dtype).repeat(count // _MOST_DRAWN + 1)
            noise = noise[:count].view(shape)
        else:
            noise = torch.from_numpy(generator.integers(-63, 64, (1, *shape)) / 32)[0]
        noise = noise.to(output.device, output.dtype).permute(tuple(reversed(range(output.dim()))))
        if recipe.trial.layout == "expanded" and count:  # as from `result.sum().backward()`
            noise = noise[(0,) * noise.dim()].expand(output.shape)
        if output.requires_grad:
            outputs.append(output)
            # Autograd hands a backward pass whatever strides the next layer produced.
            cotangents.append(noise.contiguous() if recipe.trial.layout == "example" else noise)
    before = [fingerprint(x) for x in cotangents if not (required and x.is_meta)]
    differentiate = gradients_of if required else _any_gradients
    with _added_to_grad(wanted.values()) as added:
        found = differentiate(outputs, list(wanted.values()), cotangents)
    if not all(map(torch.equal, before, map(fingerprint, cotangents))):
        raise CotangentChanged
    gradients = {}
    for (name, x), returned in zip(wanted.items(), found, strict=True):
        parts = [dense(part) for part in (returned, added.get(x)) if part is not None]
        whole = functools.reduce(torch.add, parts or [dense(torch.zeros_like(x))])
        gradients[f"the gradient of {name}"] = whole
    return gradients


@contextlib.contextmanager
def _added_to_grad(inputs: Iterable[torch.Tensor]) -> Iterator[dict[torch.Tensor, Any]]:
    """What a backward pass adds there itself, as a reversible block's does. Filled on exit."""
    held = {x: x.grad for x in inputs if x.is_leaf}
    added: dict[torch.Tensor, Any] = {}
    for x in held:
        x.grad = None
    try:
        yield added
    finally:
        for x, earlier in held.items():
            added[x], x.grad = x.grad, earlier


def inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values as plain real numbers."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _shares(one: torch.Tensor, other: torch.Tensor) -> bool:
    if not all(t.layout == torch.strided and t.numel() for t in (one, other)):
        return False
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def spelled(dtype: torch.dtype, shape: Any) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as integers, in which NaN equals itself."""
    tensor = dense(tensor)
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.element_size()])


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Enough to tell later whether a tensor changed, without doubling the memory of a large one."""
    if tensor.layout == torch.sparse_csr:
        parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
        return torch.cat([fingerprint(part).flatten().long() for part in parts])
    values = bits(tensor)
    if values.numel() <= 1 << 22:
        return values.clone()
    flat = values.reshape(-1)
    whole = len(flat) // 64 * 64
    return torch.cat([flat[:whole].view(-1, 64).sum(1, dtype=flat.dtype), flat[whole:]])
