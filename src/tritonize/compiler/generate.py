"""The compiler's front door: a problem in, source out."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from tritonize.compiler.emit.file import Face, print_file
from tritonize.compiler.emit.linker import Linker
from tritonize.compiler.library import match_library
from tritonize.compiler.library.mapping import mapping_in
from tritonize.compiler.lower import LOWERINGS
from tritonize.compiler.products.routes import described, rival_routes
from tritonize.compiler.training.passes import planned
from tritonize.graph.arguments import signature_of
from tritonize.graph.capture import capture
from tritonize.graph.nodes import Graph
from tritonize.problem.carried import carried_source
from tritonize.problem.load import Problem
from tritonize.records.generated import Generated


def generate_rivals(problem: Problem) -> list[Generated]:
    """A file for each route that is worth timing. The first is the likeliest to win."""
    return list(_files(problem))


def generate(problem: Problem) -> Generated:
    """The file whose route is the likeliest to win."""
    return next(_files(problem))


def _files(problem: Problem) -> Iterator[Generated]:
    carried = carried_source(problem)
    reference = problem.reference("meta")
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    face = Face(problem.name, signature_of(function), carried, problem.is_module)
    theirs = {face.name, *face.signature.parameters, *carried.names}
    with _deep_recursion():
        graphs = _graphs(problem, {*carried.names, *Linker(theirs).names.values()})
    for routes in rival_routes(*graphs):
        with _deep_recursion():
            modes, linker = [planned(graph, routes) for graph in graphs], Linker(theirs)
            plans = [plan for passes in modes for plan in passes.plans]
            calls = sum(len(plan.library_calls()) for plan in plans)
            linker.add_library(plans[0].graph.names, bool(calls), {face.name, *carried.names})
            is_mapping = len(plans) == 1 and not face.is_module
            mapping = mapping_in(plans[0], function) if is_mapping else None
            source, domain = print_file(modes, face, linker, mapping)
        yield Generated(
            "ModelNew" if face.is_module else face.name,
            source,
            domain,
            list(dict.fromkeys(op for plan in plans for op in plan.torch_ops)),
            sum(1 for plan in plans for _ in plan.kernels()) + calls,
            linker.names,
            "library" if calls else "compiler",
            described(routes),
        )


def _graphs(problem: Problem, taken: set[str]) -> list[Graph]:
    """One; or for a module that trains and has two modes, its training and its evaluation."""
    graph = capture(problem, LOWERINGS, taken)
    if not problem.settings.backward:
        match_library(graph)
        return [graph]
    if not any(item.broken.endswith(".training") for item in graph.assumptions):
        return [graph]
    was_training = getattr(problem.reference("meta"), "training", True)
    other = capture(problem, LOWERINGS, taken, training=not was_training)
    return [graph, other] if was_training else [other, graph]


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    """Inlining recurses once for each op in a chain."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
