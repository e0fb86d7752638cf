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
from tritonize.compiler.partition import partition
from tritonize.compiler.products.routes import described, rival_routes
from tritonize.graph.arguments import signature_of
from tritonize.graph.capture import capture
from tritonize.problem.carried import carried_source
from tritonize.problem.load import Problem
from tritonize.records.generated import Generated, Generator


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
        graph = capture(problem, LOWERINGS, taken={*carried.names, *Linker(theirs).names.values()})
        match_library(graph)
    for routes in rival_routes(graph):
        with _deep_recursion():
            plan, linker = partition(graph.branched(), routes), Linker(theirs)
            calls = len(plan.library_calls())
            linker.add_library(plan.graph.names, bool(calls), {face.name, *carried.names})
            mapping = None if face.is_module else mapping_in(plan, function)
            source, domain = print_file(plan, face, linker, mapping)
        name, kernels = "ModelNew" if face.is_module else face.name, len([*plan.kernels()]) + calls
        generator: Generator = "library" if calls else "compiler"
        yield Generated(
            name,
            source,
            domain,
            plan.torch_ops,
            kernels,
            linker.names,
            generator,
            described(routes),
        )


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    """Inlining recurses once for each op in a chain."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
