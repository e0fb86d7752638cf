"""The ways to compute a matmul or a convolution, and which are worth timing."""

from enum import Enum

import torch

from tritonize.compiler.products.attention import is_plain_attention
from tritonize.compiler.products.matmuls import contraction_of
from tritonize.graph.convolutions import PRODUCT_TYPES, sweeps_of
from tritonize.graph.nodes import Graph, Node, Value, leaves

# With more channels than this in a group, tensor cores beat plain arithmetic for certain.
_STENCIL_CHANNELS = 4


class Route(Enum):
    MATMUL = "matmul in Triton"
    VENDOR_MATMUL = "matmul in PyTorch"
    GEMM = "convolution as an implicit GEMM"
    STENCIL = "convolution as a stencil"
    CHANNELS_LAST = "convolution in PyTorch, channels last"
    VENDOR_CONVOLUTION = "convolution in PyTorch"


OWN = (Route.MATMUL, Route.GEMM, Route.STENCIL)
Routes = dict[Node, Route]

# Each picks, for every node, the first of these that the node has.
_POLICIES = (
    (Route.MATMUL, Route.GEMM, Route.STENCIL),
    (Route.MATMUL, Route.STENCIL, Route.GEMM),
    (Route.VENDOR_MATMUL, Route.CHANNELS_LAST, Route.VENDOR_CONVOLUTION),
    (Route.VENDOR_MATMUL, Route.VENDOR_CONVOLUTION),
)


def rival_routes(*graphs: Graph) -> list[Routes]:
    """A route for each product, in a few ways. The likeliest to win is first."""
    open_to = {x: routes for graph in graphs for x in graph.nodes if (routes := _routes(x, graph))}
    rivals = [{node: routes[0] for node, routes in open_to.items()}]
    for policy in _POLICIES:
        picked = {n: next(r for r in (*policy, *open_to[n]) if r in open_to[n]) for n in open_to}
        rivals += [picked] * (picked not in rivals)
    return rivals


def described(routes: Routes) -> str:
    return " and ".join(route.value for route in Route if route in routes.values())


def _routes(node: Node, graph: Graph) -> list[Route]:
    tensors = [item for item in leaves([node.args, node.results]) if isinstance(item, Value)]
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1 or not dtypes <= PRODUCT_TYPES or node.written:
        return []
    if any(size.free_symbols & graph.unknown or size == 0 for x in tensors for size in x.shape):
        return []
    is_single = dtypes == {torch.float32}
    if is_single and is_plain_attention(node, graph):
        return [Route.VENDOR_MATMUL, Route.MATMUL]
    if contraction_of(node, graph):
        # Where cuBLAS may use tensor cores itself, it is hard to beat.
        routes = [Route.MATMUL, Route.VENDOR_MATMUL]
        return routes if is_single and "matmul" not in node.tf32 else routes[::-1]
    return _convolution_routes(node, graph, is_single) if sweeps_of(node) else []


def _convolution_routes(node: Node, graph: Graph, is_single: bool) -> list[Route]:
    moves, (result,) = sweeps_of(node), node.results
    groups = graph.example(node.args["groups"])
    taken, made = (graph.example(x.shape[1]) // groups for x in (node.args["input"], result))
    vendors = [*[Route.CHANNELS_LAST] * (len(moves) in (2, 3)), Route.VENDOR_CONVOLUTION]
    if all(size == 1 for size in (result.shape[0], *result.shape[2:])) or any(
        move.transposed and size.is_Integer and size <= move.stride
        for move, size in zip(moves, result.shape[2:], strict=True)
    ):
        return vendors[-1:]  # A tile would have no rows.
    if made == 1 or (taken == 1 and groups > 1):
        return [Route.STENCIL, Route.VENDOR_CONVOLUTION]
    if taken <= _STENCIL_CHANNELS:
        return [Route.STENCIL, Route.GEMM, *vendors]
    return [Route.GEMM, *vendors] if is_single else [*vendors, Route.GEMM]
