"""`torch.compile(model, backend="tritonize")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from tritonize.backend.listing import FallbackWarning, GraphReport, new_report, reports
from tritonize.backend.options import parse_options
from tritonize.backend.running import CompiledGraph

__all__ = ["FallbackWarning", "GraphReport", "compile_graph", "reports"]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What Dynamo calls for each graph. Kernels are written when the graph first runs."""
    chosen = parse_options(mode, options)
    return CompiledGraph(module, chosen, new_report()).__call__
