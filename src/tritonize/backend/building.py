"""From a captured stretch to a file that has run once: its routes, its tuning and its check."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tritonize.backend import store, tuning
from tritonize.backend.checking import check
from tritonize.backend.listing import GraphReport
from tritonize.backend.loading import Loaded, gpu_name
from tritonize.backend.options import Options
from tritonize.backend.rehearsing import Rehearsal, fits, is_out_of_memory
from tritonize.backend.replaying import Replay
from tritonize.backend.warming import launches_of
from tritonize.cache import write_whole
from tritonize.compiler.emit.text import docstring
from tritonize.compiler.generate import Captured
from tritonize.compiler.products.routes import Route, Routes, rival_routes
from tritonize.graph.nodes import Graph, Value, leaves
from tritonize.graph.sizes import Size
from tritonize.launches import interpreter
from tritonize.launches.compile import precompile
from tritonize.records.timing import ROUTE_TIE
from tritonize.search.table import TabledFile

_log = logging.getLogger("tritonize.backend")


def build(
    captured: Captured, replay: Replay, args: Sequence[Any], options: Options, report: GraphReport
) -> Loaded | None:
    """None if no kernel comes of it."""
    (graph,) = captured.graphs
    targets = {mutation.target for mutation in graph.mutations}
    written = {item.path for item in graph.inputs if item.value in targets}
    rehearse = Rehearsal(replay.names, args, written, replay.device)
    if interpreter.interpreting():
        interpreter.mend()
    is_gpu = replay.device.type == "cuda"
    with torch.cuda.device(replay.device) if is_gpu else contextlib.nullcontext():
        routes, file = _chosen(captured, rehearse, options.tune, report)
        report.leave(file.generated.torch_ops)
        if not file.generated.kernels:
            return None
        if options.output_dir:
            suffix = f"_{report.compilations}" * bool(report.compilations)
            path = options.output_dir / f"{replay.name}{suffix}.py"
            try:
                _write(path, captured, routes, file, report)
            except OSError as error:
                report.skipped.append(f"write {path}: {error.strerror or error}")
        if options.check:
            if fits(check, file.function, replay, rehearse, any(x.is_random for x in graph.nodes)):
                report.checked += 1
            else:
                report.skipped.append(f"check {replay.name}: out of memory")
    report.compilations += 1
    report.kernels += len(file.launched)
    return file


def _chosen(
    captured: Captured, rehearse: Rehearsal, tune: bool, report: GraphReport
) -> tuple[Routes, Loaded]:
    (graph,) = captured.graphs
    gpu, rivals = gpu_name(rehearse.device), rivals_of(graph)
    key = "routes", gpu, _outline(graph)
    known = store.read(key) if gpu else None
    rivals = [routes for routes in rivals if _named(routes) == known] or rivals
    if not (tune and gpu):
        return rivals[0], _ready(captured, rivals[0], rehearse)
    timed: list[tuple[float, Routes, Loaded]] = []
    for routes in rivals:
        try:
            file = _ready(captured, routes, rehearse)
            tuning.tune(file, rehearse)
            time = tuning.microseconds(file, rehearse) if rivals[1:] else 0.0
        except Exception as error:
            if not timed:
                if not is_out_of_memory(error):
                    raise
                break
            _log.debug("A rival route dropped out", exc_info=error)
        else:
            timed.append((time * ROUTE_TIE if timed else time, routes, file))
    if not timed:
        report.skipped.append(f"tune {captured.face.name}: out of memory")
        return rivals[0], _ready(captured, rivals[0], rehearse)
    _, routes, file = min(timed, key=lambda entrant: entrant[0])
    if rivals[1:]:
        store.write(key, _named(routes))
    return routes, file


def _ready(captured: Captured, routes: Routes, rehearse: Rehearsal) -> Loaded:
    """Whatever is going to fail, in either pass, fails here, while PyTorch can still take over."""
    file = Loaded(captured.file(routes, guarded=True))
    if file.generated.kernels:
        foreseen = []
        try:
            if not interpreter.interpreting():
                precompile(foreseen := launches_of(file, rehearse))
        except Exception as error:  # an op with no fake kernel, say
            _log.debug("The kernels will compile one by one", exc_info=error)
        if not fits(rehearse, file.function):
            _log.debug("%s runs unrehearsed, for lack of memory", captured.face.name)
            file.launched.update(launch.name for launch in foreseen)
    return file


def rivals_of(graph: Graph) -> list[Routes]:
    """The first needs no tuning. An untuned dense convolution would lose to the vendor's."""
    rivals = rival_routes(graph)
    usual = dict(rivals[0])
    for node, route in usual.items():
        is_dense = route is Route.STENCIL and graph.example(node.args.get("groups", 0)) == 1
        if is_dense or route in (Route.GEMM, Route.CHANNELS_LAST):
            usual[node] = Route.VENDOR_CONVOLUTION
    return [usual, *(routes for routes in rivals if routes != usual)]


def _named(routes: Routes) -> list[str]:
    return [route.name for route in routes.values()]


def _outline(graph: Graph) -> list[Any]:
    """Its ops, with the type, layout and size class of each result."""

    @functools.cache
    def size_class(size: Size) -> int:
        return (int(graph.example(size)) - 1).bit_length()

    def kind(value: Value) -> tuple:
        return str(value.dtype), value.order, [*map(size_class, value.shape)]

    return [
        (node.name, sorted(node.tf32), [kind(x) for x in parts if isinstance(x, Value)])
        for node in graph.nodes
        for parts in [leaves([node.args, node.results])]
    ]


def _write(
    path: Path, captured: Captured, routes: Routes, file: Loaded, report: GraphReport
) -> None:
    """The same kernels, behind all the checks that a caller without Dynamo's guards needs."""
    generated = captured.file(routes)
    takes = "\n".join(f"- {line}" for line in generated.domain)
    left = ", ".join(generated.torch_ops)
    about = [
        f"Triton kernels for {generated.name} of a torch.compile run, written by tritonize.",
        f"It takes:\n{takes}",
        f"Left to PyTorch: {left}." * bool(left),
    ]
    source = f"{docstring(about)}\n\n{generated.source}"
    if file.table:
        remark = "Its table holds what had been tuned when it was written."
        source = TabledFile(source.encode(), path).merged(file.table, remark).decode()
    write_whole(path, source)
    report.files.append(path)
