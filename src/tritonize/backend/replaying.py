"""A stretch of Dynamo's graph as a live function, which the compiler takes like any other."""

import contextlib
import inspect
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from tritonize.backend.cutting import edges_of, name_of
from tritonize.backend.rehearsing import unobserved
from tritonize.compat.torch_dynamo import example_of, frames_of, label_of
from tritonize.compiler.generate import Captured, captured
from tritonize.graph.arguments import Guards
from tritonize.graph.names import Names
from tritonize.graph.origins import Narration, narrated, statement_at
from tritonize.problem.load import Problem
from tritonize.problem.spec import Carried, ProblemSpec, Settings

_TORCH = torch.__path__[0] + "/"
# What Dynamo adds to `self.layers[0].weight`.
_PLUMBING = re.compile(r"^[lg]_(self_)?|(?<![^_])(modules|parameters|buffers)_")
_RESHAPING = re.compile(r"(t|transpose|swap(axes|dims)|(un)?squeeze|resize(_as)?|as_strided|set)_")
_NARROW_METHODS = ("float", "half", "bfloat16")


class _InCurrentModes(Problem):
    def running(self, device: Any) -> AbstractContextManager[None]:
        if not self.settings.autocast:
            return contextlib.nullcontext()
        # A cached cast of a fake tensor would outlive the capture.
        dtype = getattr(torch, self.settings.autocast)
        context: Any = torch.autocast(device.type, dtype, cache_enabled=False)
        return context


class Replay:
    """It keeps only the arguments that it needs: Dynamo also passes each size that varies."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        name: str,
        device: torch.device,
        detached: Container[fx.Node] = (),
    ) -> None:
        self.nodes, self.name, self.device = nodes, name, device
        self.given, self.outputs = edges_of(nodes)
        self.detached = {k for k, node in enumerate(self.outputs) if node in detached}
        dimensions = {
            label: (node, dim)
            for node in reversed(self.given)
            if isinstance(example := example_of(node), torch.Tensor) and not _is_stale(node)
            for dim, size in enumerate(example.shape)
            if (label := label_of(size))
        }
        labels = {node: label_of(example_of(node)) for node in self.given}
        self.sizes = {node: dimensions[x] for node, x in labels.items() if x in dimensions}
        self.inputs = [node for node in self.given if node not in self.sizes]
        names = Names([name])
        self.names = [names.fresh(_PLUMBING.sub("", node.name.lower())) for node in self.inputs]
        self.failed_at: fx.Node | None = None
        """The node that raised in the last run."""

    def run(
        self, args: Sequence[Any], narration: Narration | None = None, wide: bool = False
    ) -> tuple:
        """`wide` puts float64 in the place of every narrower float that the graph names."""
        values = dict(zip(self.inputs, args, strict=True))
        values |= {node: values[tensor].shape[dim] for node, (tensor, dim) in self.sizes.items()}
        last_use = {x: node for node in self.nodes for x in node.all_input_nodes}
        kept = set(self.outputs)
        for node in self.nodes:
            self.failed_at = node
            if narration:
                narration.at(_line_of(node))
            values[node] = _call(node, values, wide)
            if narration and _is_variable(node):
                narration.variables.append((re.sub(r"_\d+$", "", node.name), values[node]))
            for used in node.all_input_nodes:
                if last_use[used] is node and used not in kept:
                    del values[used]
        self.failed_at = None
        return self.handed_on([values[node] for node in self.outputs])

    def handed_on(self, results: Sequence[Any]) -> tuple:
        """The results as later stretches expect them, whether kernels or PyTorch made them."""
        return tuple(x.detach() if k in self.detached else x for k, x in enumerate(results))

    def capture(self, args: Sequence[Any]) -> Captured:
        """Under the grad mode, autocast and TF32 flags that are in force."""
        narration, kind = Narration(), self.device.type

        def function(*args: Any) -> tuple:
            narration.origin, narration.variables = None, []
            result = self.run(args, narration)
            narration.origin = None
            return result

        formals = [
            inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in self.names
        ]
        vars(function)["__signature__"] = inspect.Signature(formals)
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        settings = Settings(
            autocast=str(autocast).removeprefix("torch.") if autocast else None,
            backward=wants_gradients(args),
        )
        problem = _InCurrentModes(
            ProblemSpec(settings=settings),
            self.name,
            function,
            tuple(args),
            lambda device, seed: tuple(args),
            carried=Carried([], "", "", set(), ""),
        )
        varying = {
            path: label
            for node, item, name in zip(self.inputs, args, self.names, strict=True)
            for path, label in _varying(node, item, name)
        }
        with narrated(narration), torch.inference_mode(False), unobserved():
            return captured(problem, Guards(self.device, varying))


def wants_gradients(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(torch.is_tensor(x) and x.requires_grad for x in args)


def _is_stale(node: fx.Node) -> bool:
    """An op such as `t_` changes Dynamo's example after the fact."""
    return any(_RESHAPING.fullmatch(name_of(user)) for user in node.users)


def _varying(node: fx.Node, item: Any, path: str) -> Iterator[tuple[str, str]]:
    example = example_of(node)
    if isinstance(item, torch.Tensor):
        is_stale = _is_stale(node) or example.ndim != item.ndim
        for dim in range(item.ndim):
            where = f"{path}.shape[{dim}]"
            if label := where if is_stale else label_of(example.shape[dim]):
                yield where, label
    elif label := label_of(example):
        yield path, label


def _call(node: fx.Node, values: dict[fx.Node, Any], wide: bool) -> Any:
    def argument(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return values[item]
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(argument, item))
        if isinstance(item, slice):
            return slice(*map(argument, (item.start, item.stop, item.step)))
        is_narrow = isinstance(item, torch.dtype) and item.is_floating_point and item.itemsize > 1
        return torch.float64 if wide and is_narrow else item

    args, kwargs = argument(node.args), {key: argument(x) for key, x in node.kwargs.items()}
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        args = (*args[:3], *map(_dense_mask, args[3:4]), *args[4:])
        kwargs |= {key: _dense_mask(x) for key, x in kwargs.items() if key == "attn_mask"}
    if not isinstance(node.target, str):
        return node.target(*args, **kwargs)
    method = "double" if wide and node.target in _NARROW_METHODS else node.target
    return getattr(args[0], method)(*args[1:], **kwargs)


def _dense_mask(mask: torch.Tensor | None) -> torch.Tensor | None:
    """A mask that is expanded along the keys would send attention down PyTorch's unfused path."""
    steps = () if mask is None else mask.stride()[-1:]
    is_expanded = any(isinstance(step, int) and step == 0 for step in steps)
    return mask.contiguous() if mask is not None and is_expanded else mask


def _line_of(node: fx.Node) -> str:
    """The innermost statement outside torch: a library of models counts as the user's code."""
    frames = frames_of(node)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return statement_at(*frames[-1]) if frames else ""


def _is_variable(node: fx.Node) -> bool:
    """Dynamo names a node after its op, unless the user assigned it to a variable."""
    return re.sub(r"_\d+$", "", node.name).strip("_") != name_of(node).strip("_")
