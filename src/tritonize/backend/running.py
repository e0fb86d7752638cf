"""Call the compiled stretches of a graph, compile again where they refuse, or run PyTorch."""

import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tritonize.backend import cutting
from tritonize.backend.building import build
from tritonize.backend.flowing import beyond_gradients
from tritonize.backend.listing import GraphReport
from tritonize.backend.loading import Loaded
from tritonize.backend.options import Options
from tritonize.backend.replaying import Replay
from tritonize.compat.torch_dynamo import obstacle_in
from tritonize.launches.interpreter import interpreting

# Each costs another capture of what stands before it.
_MOST_BARRED = 8
_log = logging.getLogger("tritonize.backend")
# Capture patches PyTorch, so two threads must not be in it at once.
_compiling = threading.RLock()


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, options: Options, report: GraphReport) -> None:
        self.module, self.options, self.report = module, options, report
        self.barred: set[fx.Node] = set()
        """The nodes that capture could not get past."""
        self.detached: set[fx.Node] = set()
        """The nodes that lose their gradient where they cross a cut."""
        self.is_new = True
        self._numbers = itertools.count()
        nodes = list(module.graph.nodes)
        self.device = cutting.device_of(nodes)
        self.call: Callable[..., Any] = module.forward
        if self.device.type != "cuda" and not interpreting():
            report.fall_back("a graph with no tensor on a GPU")
        elif obstacle := obstacle_in(nodes):
            report.fall_back(f"a graph with {obstacle}")
        else:
            inputs = [node for node in nodes if node.op == "placeholder"]
            calls = [node for node in nodes if node.op not in ("placeholder", "output")]
            try:
                self.detached = beyond_gradients(nodes)
                self.call = self.assembled(inputs, calls, nodes[-1].args[0])
            except Exception as error:
                self.failed(error)

    def __call__(self, *args: Any) -> Any:
        result = self.call(*args)
        if self.is_new:
            self.is_new = False
            self.report.warn()
        return result

    def assembled(
        self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], result: Any
    ) -> Callable[..., Any]:
        steps = cutting.cut(nodes, self.device, self.barred)
        self.report.leave(cutting.left_ops(steps))
        return cutting.joined(self.module, inputs, steps, result, lambda x: _Stretch(self, x))

    def next_name(self) -> str:
        number = next(self._numbers)
        return self.report.name + f"_part{number}" * bool(number)

    def failed(self, error: Exception) -> None:
        _log.debug("%s was not compiled", self.report.name, exc_info=error)
        cause = str(error).strip().partition("\n")[0][:300]
        self.report.fall_back(f"what was not compiled ({type(error).__name__}: {cause})")


class _Stretch:
    def __init__(self, graph: CompiledGraph, nodes: list[fx.Node]) -> None:
        self.graph = graph
        self.replay = replay = Replay(nodes, graph.next_name(), graph.device, graph.detached)
        kept = [k for k, node in enumerate(replay.given) if node not in replay.sizes]
        self.kept = kept if replay.sizes else None
        self.files: list[Loaded] = []
        self.otherwise: Callable[..., Any] | None = None
        """Once set, it takes the calls that no file does."""
        if not any(map(cutting.tensors_of, [*nodes, *replay.given])):
            self.otherwise = self.in_pytorch

    @functools.cached_property
    def in_pytorch(self) -> Callable[..., Any]:
        replay = self.replay
        return cutting.joined(self.graph.module, replay.given, replay.nodes, tuple(replay.outputs))

    def __call__(self, *given: Any) -> Any:
        args = given if self.kept is None else [given[k] for k in self.kept]
        for file in self.files:
            try:
                return file.function(*args)
            except file.refusal:
                continue
            except file.overlap:
                self.graph.report.fall_back("calls that write to an input which overlaps another")
                self.graph.is_new = True
                return self.replay.handed_on(self.in_pytorch(*given))
        if self.otherwise:
            return self.replay.handed_on(self.otherwise(*given))
        with _compiling:
            start = time.perf_counter()
            self._compile(args)
            self.graph.report.seconds += time.perf_counter() - start
        return self(*given)

    def _compile(self, args: Sequence[Any]) -> None:
        """Adds a file, or sets `otherwise`."""
        graph, replay, limit = self.graph, self.replay, self.graph.options.recompile_limit
        graph.is_new = True
        if len(self.files) > limit:
            graph.report.fall_back(f"calls that need more than recompile_limit={limit} allows")
            self.otherwise = self.in_pytorch
            return
        captured = None
        try:
            captured = replay.capture(args)
            file = build(captured, replay, args, graph.options, graph.report)
        except Exception as error:
            culprit = replay.failed_at if captured is None else None
            if culprit and len(graph.barred) < _MOST_BARRED:
                _log.debug("%s stays in PyTorch", culprit.name, exc_info=error)
                graph.barred.add(culprit)
                self.otherwise = graph.assembled(replay.given, replay.nodes, tuple(replay.outputs))
                return
            graph.failed(error)
            file = None
        if file:
            self.files.append(file)
        else:
            self.otherwise = self.in_pytorch
