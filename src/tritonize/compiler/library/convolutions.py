"""Find `irfft(rfft(x, n) * spectrum, n)[..., :count]`, which one kernel does on chip."""

from collections import defaultdict

import sympy
import torch

from tritonize.compiler.library.editing import operands, value_like, visible
from tritonize.graph.nodes import Graph, Node, Origin, Value
from tritonize.graph.sizes import Div, Mod, Power, product, same


def fuse_convolutions(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _is_along_rows(node) and node.args["hermitian"] and node.args["inverse"]:
            _fuse(graph, node)


def _is_along_rows(node: Node) -> bool:
    return node.name == "fft_dft" and node.args["dim"] == len(node.results[0].shape) - 1


def _fuse(graph: Graph, back: Node) -> None:
    makers = {result: node for node in graph.nodes for result in node.results}
    users: dict[Value, list[Node | None]] = defaultdict(list, {x: [None] for x in visible(graph)})
    for node in graph.nodes:
        for operand in operands(node):
            users[operand].append(node)

    times = makers.get(back.args["x"])
    if times is None or times.name != "mul.Tensor" or users[back.args["x"]] != [back]:
        return
    factors = operands(times)
    if len(factors) != 2 or not all(map(_is_spectrum, factors)):
        return
    forwards = [
        forth
        for factor in factors
        if (forth := makers.get(factor)) and users[factor] == [times] and _undoes(back, forth)
    ]
    if not forwards:
        return
    # Of two transforms, the smaller is the filter, and goes through memory.
    forth = max(forwards, key=lambda node: graph.example(product(node.args["x"].shape)))
    (spectrum,) = (factor for factor in factors if factor is not forth.results[0])

    n = forth.args["n"]
    gone, result, nodes = [forth, times, back], back.results[0], []
    if len(users[result]) == 1 and (cut := users[result][0]) and _keeps_the_start(cut):
        gone.append(cut)
        result = cut.results[0]
    origins = dict.fromkeys(x.origin.text for node in gone for x in node.results if x.origin)
    if origin := back.results[0].origin:
        result.origin = Origin(origin.order, "\n".join(origins))
    if spectrum.dtype != torch.complex64:
        nodes.append(Node("to", {"self": spectrum}, [value_like(spectrum, dtype=torch.complex64)]))
        spectrum = nodes[-1].results[0]
    call = {"x": forth.args["x"], "spectrum": spectrum, "n": n, "count": result.shape[-1]}
    if excess := 1 - forth.args["power"] - back.args["power"]:
        unscaled = value_like(result)
        nodes.append(Node("fft_convolve", call, [unscaled]))
        nodes.append(Node("mul", {"self": unscaled, "other": Power(n, float(excess))}, [result]))
    else:
        nodes.append(Node("fft_convolve", call, [result]))
    # The slice's length may be known only where the slice stood.
    place = graph.nodes.index(gone[-1])
    graph.nodes[place : place + 1] = nodes
    graph.nodes[:] = [node for node in graph.nodes if node not in gone]


def _is_spectrum(value: Value) -> bool:
    """Factors that are not stretched along the rows are equally long: capture saw to that."""
    return value.shape[-1:] not in [(), (1,)]


def _undoes(back: Node, forth: Node) -> bool:
    if not _is_along_rows(forth) or forth.args["inverse"] or forth.args["hermitian"]:
        return False
    n, m = sympy.sympify(forth.args["n"]), sympy.sympify(back.args["n"])
    by_default = Mod(n, 2) == 0 and same(m, 2 * back.args["x"].shape[-1] - 2)
    is_rfft = not forth.args["x"].dtype.is_complex and same(forth.args["count"], Div(n, 2) + 1)
    return is_rfft and (same(n, m) or by_default)


def _keeps_the_start(node: Node) -> bool:
    if node.name != "view" or node.args["view"].kind != "slice":
        return False
    dim, start, _, step = node.args["view"].args
    return (dim, start, step) == (len(node.results[0].shape) - 1, 0, 1)
