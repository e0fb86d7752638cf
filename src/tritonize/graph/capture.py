"""Run a reference on fake tensors, and return its graph."""

import contextlib
import dataclasses
import inspect
from collections import Counter
from collections.abc import Collection, Container, Iterator
from typing import Any
from unittest import mock

import sympy
import torch

from tritonize.compat import fake
from tritonize.errors import InputError
from tritonize.graph.arguments import Arguments, Freedom
from tritonize.graph.memory import Root, Slot, UnsupportedWriteError
from tritonize.graph.names import Names
from tritonize.graph.nodes import (
    Assumption,
    Graph,
    Input,
    Mutation,
    Output,
    Value,
    View,
    leaves,
    map_leaves,
)
from tritonize.graph.recorder import (
    BranchOnValueError,
    LargeConstantError,
    LeavesDeviceError,
    Recorder,
)
from tritonize.graph.shadows import shadowed
from tritonize.graph.symbols import Symbols
from tritonize.problem.errors import is_user_file, shown, user_error, user_line
from tritonize.problem.load import Problem

_BRANCH = (
    "Python reads a tensor's value here, so the code has no single graph",
    "Choose with torch.where, or move the branch out and optimize each side on its own.",
)
_REFUSALS: dict[Any, tuple[str, str]] = {
    **dict.fromkeys([BranchOnValueError, *fake.ValueNeeded], _BRANCH),
    LargeConstantError: (
        "this reads {}, which is not an argument, a parameter or a buffer",
        "Pass it as an argument.",
    ),
    LeavesDeviceError: (
        "this moves a tensor to the CPU, where no kernel can follow",
        "Return the tensor, and move it in the caller.",
    ),
    UnsupportedWriteError: ("this update cannot be followed: {}", "Write it out of place."),
}


def capture(problem: Problem, lowered: Container[str], taken: Collection[str] = ()) -> Graph:
    """The most general graph that can be had.

    `lowered` names the ops that the caller can take. The graph's own names avoid those `taken`.
    """
    attempts = [Freedom(), Freedom(scalars=False), Freedom(sizes=False, scalars=False)]
    if any(torch.is_tensor(item) and item.shape[:1] == (1,) for item in leaves(problem.example)):
        attempts.insert(0, Freedom(batch_of_one=True))
    for freedom in attempts[:-1]:
        with contextlib.suppress(Exception, SystemExit):
            if graph := _attempt(problem, lowered, freedom, taken):
                return graph
    try:
        graph = _attempt(problem, lowered, attempts[-1], taken)
    except (Exception, SystemExit) as error:
        raise _explained(error) from error
    assert graph is not None, "with nothing symbolic, there is no condition to fail"
    return graph


def _explained(error: BaseException) -> InputError:
    for kind, (cause, advice) in _REFUSALS.items():
        if isinstance(error, kind):
            file, number, line = user_line(error) or ("", 0, "")
            place = f"{shown(file)}:{number}: " if file else ""
            lines = [f"{place}{cause.format(error)}.", line and f"    {line}", advice]
            return InputError("\n".join(filter(None, lines)))
    advice = "Make it run on the example inputs, using PyTorch ops only."
    return user_error(error, "running the reference", advice)


def _attempt(
    problem: Problem, lowered: Container[str], freedom: Freedom, taken: Collection[str]
) -> Graph | None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    symbols = Symbols(fake.FakeWorld(), Names([problem.name, *taken]))
    recorder = Recorder(symbols, lowered)
    arguments = Arguments(recorder, device, freedom)
    reference = problem.reference("meta")
    with contextlib.ExitStack() as stack:
        function = reference
        if isinstance(reference, torch.nn.Module):
            reference = stack.enter_context(arguments.state(reference))
            function = reference.forward
        args, kwargs = arguments.call(function, problem.example)
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        if freedom.sizes and is_user_file(scope.get("__file__") or "") and scope:
            stack.enter_context(shadowed(scope))
        stack.enter_context(problem.running(device))
        stack.enter_context(_recording(recorder))
        result = reference(*args, **kwargs)
        recorder.name_variables()
        result = _outputs(result, recorder)
    conditions = symbols.solve()
    if conditions is None:
        return None
    mutations = [_mutation(root) for root in arguments.roots if root.writes]
    assumptions = arguments.assumptions + conditions
    for root in arguments.roots:  # the caller can see its inputs
        recorder.memory.use(Slot(root))
    if recorder.memory.depends_on_strides:
        assumptions += _example_layouts(arguments.inputs)
    autocast = getattr(torch, problem.settings.autocast or "", None)
    graph = Graph(
        arguments.inputs,
        recorder.nodes,
        result,
        mutations,
        assumptions,
        symbols.sources,
        symbols.examples,
        autocast,
        declared={item.value: item.value.shape for item in _tensors(arguments.inputs)},
        unknown=symbols.unknown,
        names=symbols.names,
    )
    _resolve(graph, symbols)
    return graph


@contextlib.contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    symbols = recorder.symbols

    def branched(condition: Any, outcome: bool) -> None:
        # PyTorch's own branches inside an op are about strides, or are among its guards.
        if not recorder.depth:
            condition = symbols.translated(condition)
            symbols.require(condition if outcome else sympy.Not(condition))

    contiguous = recorder.contiguous(torch.Tensor.contiguous)
    with (
        torch.enable_grad(),
        mock.patch.object(torch.Tensor, "contiguous", contiguous),
        mock.patch.object(torch.Tensor, "cpu", side_effect=LeavesDeviceError),
        fake.watching_branches(branched),
        recorder.world.intercepting(recorder.handle),
    ):
        yield


def _outputs(result: Any, recorder: Recorder) -> Any:
    tensors = {id(item): item for item in leaves(result) if isinstance(item, torch.Tensor)}
    sharing = Counter(recorder.slot(tensor).root for tensor in tensors.values())

    def output(slot: Slot) -> Output:
        root = slot.root
        recorder.memory.use(slot)
        if root.initial is not None:
            return Output(root.initial, slot.views, slot.tracked)
        # The caller cannot tell a view of a temporary from a new tensor.
        expanded = any(view.kind == "expand" for view in slot.views)
        if sharing[root] == 1 and not expanded and slot.views:
            return Output(recorder.memory.read(slot), (), slot.tracked)
        twin = root.copy_of
        if twin and twin.root.initial is not None and not root.writes and not twin.root.writes:
            return Output(root.value, slot.views, slot.tracked, unless_contiguous=output(twin))
        return Output(root.value, slot.views, slot.tracked)

    outputs = {key: output(recorder.slot(tensor)) for key, tensor in tensors.items()}

    def convert(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return outputs[id(item)]
        if isinstance(item, fake.SYMBOLIC):
            return recorder.symbols.of(item)
        if item is None or isinstance(item, int | float | complex | str | torch.dtype):
            return item
        raise InputError(
            f"The reference returns a {type(item).__name__}. Return tensors, numbers, or tuples, "
            "lists and dicts of those."
        )

    return map_leaves(result, convert)


def _mutation(root: Root) -> Mutation:
    assert root.initial is not None
    views, value = root.writes[-1]
    # A kernel can write one slice and leave the rest alone.
    if any(other != views for other, _ in root.writes) or any(
        view.kind in ("reshape", "contiguous") for view in views
    ):
        views, value = (), root.value
    return Mutation(root.initial, views, value, root.write_is_tracked)


def _tensors(inputs: list[Input]) -> list[Input]:
    return [item for item in inputs if isinstance(item.value, Value)]


def _example_layouts(inputs: list[Input]) -> Iterator[Assumption]:
    for item in _tensors(inputs):
        order = item.value.order
        turned = "" if list(order) == sorted(order) else f".permute{order}"
        yield Assumption(
            f"not {item.name}{turned}.is_contiguous()",
            f"{item.path}{turned} must be contiguous: the reference writes to a tensor that other "
            "strides would make a copy",
            (f"{item.name}.stride()",),
        )


def _resolve(graph: Graph, symbols: Symbols) -> None:
    """Rewrite every size in the symbols that are left free."""

    def resolve(item: Any) -> Any:
        if isinstance(item, sympy.Basic):
            return symbols.resolved(item)
        if isinstance(item, View):
            return dataclasses.replace(item, args=map_leaves(item.args, resolve))
        if isinstance(item, Value):
            item.shape = map_leaves(item.shape, resolve)
        elif isinstance(item, Output | Mutation):
            item.views = map_leaves(item.views, resolve)
            resolve(getattr(item, "unless_contiguous", None))
        return item

    for item in _tensors(graph.inputs):
        resolve(item.value)
    for node in graph.nodes:
        node.args = map_leaves(node.args, resolve)
        node.results = map_leaves(node.results, resolve)
    graph.result = map_leaves(graph.result, resolve)
    map_leaves(graph.mutations, resolve)
