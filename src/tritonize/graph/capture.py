"""Run a reference on fake tensors, and return its graph."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Container, Iterator
from typing import Any

import sympy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tritonize.compat import fake
from tritonize.errors import InputError
from tritonize.graph.arguments import Arguments, Freedom, Guards
from tritonize.graph.gradients import differentiate
from tritonize.graph.memory import Slot
from tritonize.graph.names import Names
from tritonize.graph.nodes import (
    Assumption,
    Graph,
    Input,
    Output,
    Value,
    View,
    leaves,
    map_leaves,
    tf32_allowed,
)
from tritonize.graph.recorder import Recorder
from tritonize.graph.refusals import (
    GradientWriteError,
    RefusalError,
    UnsupportedWriteError,
    explained,
)
from tritonize.graph.results import mutation_of, outputs_of
from tritonize.graph.shadows import shadowed
from tritonize.graph.state import watched_state
from tritonize.graph.symbols import Symbols
from tritonize.graph.watching import recording
from tritonize.problem.errors import is_user_file, user_line
from tritonize.problem.live import require_replaceable
from tritonize.problem.load import Problem
from tritonize.problem.tensors import tensors_in
from tritonize.records.generated import STRIDES_MATTER


def capture(
    problem: Problem,
    lowered: Container[str],
    taken: Collection[str] = (),
    training: bool | None = None,
    guards: Guards | None = None,
) -> Graph:
    """The most general graph that can be had.

    `lowered` names the ops that the caller can take. The graph's own names avoid those `taken`.
    `training` puts a module in that mode.
    """
    attempts = [Freedom(), Freedom(scalars=False), Freedom(sizes=False, scalars=False)]
    if guards:
        attempts = attempts if guards.varying else attempts[-1:]
    elif any(torch.is_tensor(item) and item.shape[:1] == (1,) for item in leaves(problem.example)):
        attempts.insert(0, Freedom(batch_of_one=True))
    backward = problem.settings.backward
    attempts = [
        dataclasses.replace(x, gradients=backward, short_selections=not backward, guards=guards)
        for x in attempts
    ]
    refusal = None
    for freedom in attempts[:-1]:
        try:
            if graph := _writable(problem, lowered, freedom, taken, training):
                return graph
        except (Exception, SystemExit) as error:
            refusal = str(explained(error)) if isinstance(error, RefusalError) else refusal
    try:
        graph = _writable(problem, lowered, attempts[-1], taken, training)
    except (Exception, SystemExit) as error:
        # With fixed sizes `int(tensor)` fails, where an earlier attempt went on to the real cause.
        if refusal and isinstance(error, fake.ValueNeeded):
            raise InputError(refusal) from error
        raise explained(error) from error
    assert graph is not None, "with nothing symbolic, there is no condition to fail"
    return graph


def _writable(
    problem: Problem, lowered: Container[str], freedom: Freedom, *rest: Any
) -> Graph | None:
    try:
        return _attempt(problem, lowered, freedom, *rest)
    except UnsupportedWriteError:
        if not freedom.short_selections:
            raise
        longer = dataclasses.replace(freedom, short_selections=False)
        return _attempt(problem, lowered, longer, *rest)


def _attempt(
    problem: Problem,
    lowered: Container[str],
    freedom: Freedom,
    taken: Collection[str],
    training: bool | None,
) -> Graph | None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    device = freedom.guards.device if freedom.guards else device
    symbols = Symbols(fake.FakeWorld(), Names([problem.name, *taken]))
    recorder = Recorder(symbols, lowered, freedom.short_selections)
    arguments = Arguments(recorder, device, freedom)
    reference: Any = problem.reference("meta")
    assigned: dict[str, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        function = reference
        if isinstance(reference, torch.nn.Module):
            require_replaceable(reference)
            if training is not None:
                reference.train(training)
            recorder.unwatched = {id(x): x for x in tensors_in([problem.target, reference])}
            reference = stack.enter_context(watched_state(reference, arguments, assigned))
            function = reference.forward
        args, kwargs = arguments.call(function, problem.example)
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        if freedom.sizes and is_user_file(scope.get("__file__") or "") and scope:
            stack.enter_context(shadowed(scope, symbols))
        stack.enter_context(problem.running(device))
        if freedom.gradients and device.type == "cpu":
            # Autograd would choose an op that only the CPU has, and the file is meant for a GPU.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(recording(recorder, freedom.gradients))
        before = map_leaves([args, kwargs], id)
        # Not `__call__`: the generated class inherits that, and runs the module's own hooks.
        result = (reference.forward if problem.is_module else function)(*args, **kwargs)
        if map_leaves([args, kwargs], id) != before:
            raise UnsupportedWriteError("changes a list or dict that it was passed")
        recorder.name_variables()
        for node in recorder.nodes:  # A file can check the flags only as its caller has them.
            node.tf32 &= tf32_allowed()
        returned = (result, *assigned.values()) if assigned else result
        result = outputs_of(returned, recorder)
        backward = None
        if freedom.gradients:
            try:
                backward = differentiate(recorder, arguments.tensors, returned, result)
            except UnsupportedWriteError as error:
                if user_line(error):  # in a backward method of their own
                    raise
                raise GradientWriteError from error
    if arguments.writes_to_a_tie():
        tied = dataclasses.replace(freedom, untied=False)  # A write shows under both names.
        return _attempt(problem, lowered, tied, taken, training)
    for root in arguments.roots:  # the caller can see its inputs
        recorder.memory.use(Slot(root))
    for fork in recorder.memory.forks_that_matter:
        for condition in fork.conditions():
            symbols.require(condition)
    conditions = symbols.solve()
    if conditions is None:
        return None
    mutations = [mutation_of(root) for root in arguments.roots if root.writes]
    assumptions = arguments.assumptions + conditions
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
        late=symbols.late,
        names=symbols.names,
        phrased=symbols.phrased,
        backward=backward,
        assigned=tuple(assigned),
    )
    _resolve(graph, symbols)
    return graph


def _tensors(inputs: list[Input]) -> list[Input]:
    return [item for item in inputs if isinstance(item.value, Value)]


def _example_layouts(inputs: list[Input]) -> Iterator[Assumption]:
    for item in _tensors(inputs):
        order = item.value.order
        turned = "" if list(order) == sorted(order) else f".permute{order}"
        yield Assumption(
            f"not {item.name}{turned}.is_contiguous()",
            f"{item.path}{turned} must be contiguous, since {STRIDES_MATTER}",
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
        elif isinstance(item, Output):
            item.views = map_leaves(item.views, resolve)
            resolve(item.unless_contiguous)
        return item

    for item in _tensors(graph.inputs):
        resolve(item.value)
    for node in graph.nodes:
        node.args = map_leaves(node.args, resolve)
        node.results = map_leaves(node.results, resolve)
    graph.result = map_leaves(graph.result, resolve)
    if graph.backward:
        map_leaves([graph.backward.cotangents, graph.backward.gradients], resolve)
    for mutation in graph.mutations:
        mutation.parts = map_leaves(mutation.parts, resolve)
