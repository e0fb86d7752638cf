"""The compiler's front door: a problem in, source out."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tritonize.compiler.casts import share_casts
from tritonize.compiler.emit.file import Face, print_file
from tritonize.compiler.emit.linker import Linker
from tritonize.compiler.library import match_library
from tritonize.compiler.library.mapping import mapping_in
from tritonize.compiler.lower import LOWERINGS
from tritonize.compiler.products.routes import Routes, described, rival_routes
from tritonize.compiler.training.passes import planned
from tritonize.graph.arguments import Guards, signature_of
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


@dataclass(frozen=True)
class Captured:
    """A reference's graphs, from which a file can be printed for any route."""

    face: Face
    function: Any
    graphs: list[Graph]

    @property
    def theirs(self) -> set[str]:
        return {self.face.name, *self.face.signature.parameters, *self.face.carried.names}

    def file(self, routes: Routes, guarded: bool = False) -> Generated:
        """`guarded` leaves out the checks that the caller's guards make."""
        face = replace(self.face, guarded=guarded)
        with _deep_recursion():
            modes, linker = [planned(graph, routes) for graph in self.graphs], Linker(self.theirs)
            plans = [plan for passes in modes for plan in passes.plans]
            calls = sum(len(plan.library_calls()) for plan in plans)
            linker.add_library(plans[0].graph.names, bool(calls), {face.name, *face.carried.names})
            is_mapping = len(plans) == 1 and not face.is_module and not guarded
            mapping = mapping_in(plans[0], self.function) if is_mapping else None
            source, domain = print_file(modes, face, linker, mapping)
        return Generated(
            "ModelNew" if face.is_module else face.name,
            source,
            domain,
            list(dict.fromkeys(op for plan in plans for op in plan.torch_ops)),
            sum(1 for plan in plans for _ in plan.kernels()) + calls,
            linker.names,
            "library" if calls else "compiler",
            described(routes),
        )


def _files(problem: Problem) -> Iterator[Generated]:
    found = captured(problem)
    yield from map(found.file, rival_routes(*found.graphs))


def captured(problem: Problem, guards: Guards | None = None) -> Captured:
    carried = carried_source(problem)
    reference = problem.reference("meta")
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    face = Face(problem.name, signature_of(function), carried, problem.is_module)
    found = Captured(face, function, [])
    with _deep_recursion():
        taken = {*carried.names, *Linker(found.theirs).names.values()}
        graphs = _graphs(problem, taken, guards)
    for graph in graphs:
        share_casts(graph)
    return replace(found, graphs=graphs)


def _graphs(problem: Problem, taken: set[str], guards: Guards | None) -> list[Graph]:
    """One; or for a module that trains and has two modes, its training and its evaluation."""
    graph = capture(problem, LOWERINGS, taken, guards=guards)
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
