"""Replace attention, written out or called by name, with the kernel that stores no scores."""

from collections.abc import Iterator, Mapping

import sympy
import torch

from tritonize.compiler.library.contractions import Turned, plain
from tritonize.compiler.library.editing import operands, value_like, visible
from tritonize.compiler.library.scores import Attention, alike, attentions_ending_in, unscaled
from tritonize.compiler.library.triangles import CASTS, kind_of
from tritonize.compiler.lower import LOWERINGS
from tritonize.graph.nodes import Graph, Node, Origin, Value, View
from tritonize.graph.sizes import Mod, Power, Size, product, same
from tritonize.targets import LARGEST_HEAD

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TrueDiv = sympy.Function("TrueDiv", real=True)
# These are positive where their arguments are.
_KEEP_SIGN = ("Mul", "Add", "Pow", "TrueDiv", "float", "math.sqrt")


def fuse_attention(graph: Graph) -> None:
    makers = _makers(graph.nodes)
    for node in list(graph.nodes):
        candidates = [*_by_name(node), *attentions_ending_in(node, makers)]
        if any(_fuse(graph, node, found, makers) for found in candidates):
            makers = _makers(graph.nodes)


def _makers(nodes: list[Node]) -> dict[Value, Node]:
    return {result: node for node in nodes for result in node.results}


def _by_name(node: Node) -> Iterator[Attention]:
    args = node.args
    if node.name != "scaled_dot_product_attention" or args["attn_mask"] or args["dropout_p"] != 0:
        return
    q, k, v, result = map(plain, [*operands(node), *node.results])
    scale = Power(q.value.shape[-1], -0.5) if args["scale"] is None else args["scale"]
    reach = sympy.S.One if args["is_causal"] else None
    yield Attention(
        q, k, v, result, [sympy.sympify(scale)], reach=reach, is_grouped=args["enable_gqa"]
    )


def _fuse(graph: Graph, last: Node, found: Attention, makers: Mapping[Value, Node]) -> bool:
    nodes: list[Node] = []
    dtype, dims = found.result.value.dtype, found.result.dims
    q, k = (_operand(x, found, makers, nodes) for x in (found.q, found.k))
    v = _viewed(found.v.value, found.v.dims, nodes)
    shape = tuple(found.result.value.shape[dim] for dim in dims)
    if not (dtype in _DTYPES and q.dtype == k.dtype == v.dtype == dtype and len(shape) <= 4):
        return False
    conditions = [c for c in _conditions(q, k, v, shape, found) if c is not sympy.true]
    if not all(not c.free_symbols & graph.unknown and graph.example(c) for c in conditions):
        return False

    if not alike(q.shape[:-1], shape[:-1]):  # The result takes its batch from q.
        whole = value_like(q, (*shape[:-1], q.shape[-1]))
        nodes.append(Node("view", {"self": q, "view": View("expand", (whole.shape,))}, [whole]))
        q = whole
    scale = product(found.factors)
    scale = _TrueDiv(scale, product(found.divisors)) if found.divisors else scale
    call = {"q": q, "k": k, "v": v, "scale": scale}
    call |= {} if found.reach is None else {"high": found.reach}
    call |= {"adds_mask": True} if found.adds_mask else {}
    out = value_like(found.result.value, shape)
    steps = [x.origin for node in [*found.inner[::-1], last] for x in node.results if x.origin]
    if out.origin:
        out.origin = Origin(out.origin.order, "\n".join(dict.fromkeys(x.text for x in steps)))
    nodes.append(Node("attention_whole", call, [out], last.op))
    out = _viewed(out, tuple(map(dims.index, range(len(dims)))), nodes)
    nodes[-1].results = [found.result.value]

    place = graph.nodes.index(last)
    kept = _without_unused([*graph.nodes[:place], *nodes, *graph.nodes[place + 1 :]], found, graph)
    if any(node in found.inner for node in kept):
        return False
    found.result.value.origin = out.origin
    graph.nodes[:] = kept
    for condition in conditions:
        graph.assume(condition)
    return True


def _operand(x: Turned, found: Attention, makers: Mapping[Value, Node], nodes: list[Node]) -> Value:
    """q or k, without the scales and the widening casts that the kernel applies itself."""
    value, dims, dtype = x.value, x.dims, found.result.value.dtype
    while (node := makers.get(value)) and value.dtype in (dtype, torch.float32):
        if node.name == "view" and node.args["view"].kind == "permute":
            value, dims = node.args["self"], tuple(node.args["view"].args[0][dim] for dim in dims)
        elif kind_of(node) in CASTS and node.args["self"].dtype == dtype != value.dtype:
            value = node.args["self"]
        elif source := unscaled(node, found, makers):
            value = source
        else:
            break
    return _viewed(value, dims, nodes)


def _viewed(value: Value, dims: tuple[int, ...], nodes: list[Node]) -> Value:
    if Turned(value, dims).is_plain:
        return value
    shape, order = tuple(value.shape[dim] for dim in dims), tuple(map(dims.index, value.order))
    turned = Value(shape, value.dtype, order, origin=value.origin)
    nodes.append(Node("view", {"self": value, "view": View("permute", (dims,))}, [turned]))
    return turned


def _conditions(
    q: Value, k: Value, v: Value, shape: tuple[Size, ...], found: Attention
) -> Iterator[Size]:
    """What the kernel needs. Capture has not seen to all of it: PyTorch may broadcast more."""
    equal = [(k.shape[-1], q.shape[-1]), (v.shape[-2], k.shape[-2])]
    for x in (q, k, v):
        batch = list(zip(x.shape[-3::-1], shape[-3::-1], strict=False))
        if found.is_grouped and x is not q and batch and not same(*batch[0]):
            heads, all_heads = batch.pop(0)
            equal += [(Mod(all_heads, heads), 0), (v.shape[-3], k.shape[-3])]
        equal += [(size, wanted) for size, wanted in batch if size != 1]
    yield from (sympy.Eq(a, b) for a, b in equal if not same(a, b))
    yield q.shape[-1] >= 1
    yield from (x.shape[-1] <= LARGEST_HEAD for x in (q, v))
    # The kernel scales after it has taken the maximum.
    yield from (x > 0 for x in found.factors + found.divisors if not _is_positive(x, q.shape[-1]))
    if found.reach is not None:  # For a query that sees no key, it gives zeros and a softmax NaN.
        yield found.reach >= 1


def _is_positive(number: Size, head: Size) -> bool:
    kind = type(number).__name__
    if kind == "Power" or kind in _KEEP_SIGN:
        parts = number.args[:1] if kind in ("Power", "Pow") else number.args
        return number == head or all(_is_positive(part, head) for part in parts)
    return number == head or bool(number.is_positive)


def _without_unused(nodes: list[Node], found: Attention, graph: Graph) -> list[Node]:
    """Drop what only the scores needed. A mask may have taken its shape or type from them."""
    needed, kept = set(visible(graph)), []
    for node in reversed(nodes):
        is_pure = (node.name in LOWERINGS or kind_of(node) in LOWERINGS) and not node.is_random
        is_idle = needed.isdisjoint(node.results) and node.name != "item"
        if not (is_idle and (is_pure or node in found.inner)):
            needed.update(operands(node))
            kept.append(node)
    return kept[::-1]
