"""Cut a graph into its forward and backward passes, and plan each."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import sympy

from tritonize.compiler.partition import Partition
from tritonize.compiler.plan import Plan
from tritonize.compiler.products.routes import Routes
from tritonize.compiler.rounding import exact_values, shifted_values
from tritonize.compiler.training.partition import PassPartition
from tritonize.compiler.training.saving import needed, saved_values
from tritonize.errors import InputError
from tritonize.graph.nodes import Graph, Input, Output, Value, View, leaves
from tritonize.graph.sizes import Size


@dataclasses.dataclass(frozen=True)
class Passes:
    forward: Plan
    backward: Plan | None = None
    """Its inputs are what was saved, the gradients of the results, and numbers."""
    saved: tuple[Value, ...] = ()

    @property
    def plans(self) -> list[Plan]:
        return [self.forward, *filter(None, [self.backward])]


def planned(graph: Graph, routes: Routes) -> Passes:
    graph = graph.branched()
    if not (joint := graph.backward):
        return Passes(Partition(graph).planned(routes))
    forward, later = graph.nodes[: joint.start], graph.nodes[joint.start :]
    wanted = [x.base for x in joint.gradients.values() if x]
    saved = saved_values(graph, forward, needed(later, wanted, ()))
    forward_pass = PassPartition(dataclasses.replace(graph, nodes=forward), saved)
    # Either pass may compare with what the other computed, so both must have the same bits.
    forward_pass.exact = exact_values(graph)
    first = forward_pass.planned(routes)

    nodes = needed([x for x in graph.nodes if x.name != "item"], wanted, saved)
    # A node with several results may be repeated for one of them, and must not make the others.
    made = {x for node in nodes for x in node.results}
    saved = [x for x in saved if x not in made]
    names = {value: buffer.name for value, buffer in first.inputs.items()}
    names |= {value: ref.buffer.name for value, ref in first.outputs.items()}
    dense = {item.value: item.dense for item in graph.inputs}
    inputs = [Input(names[x], names[x], x, dense.get(x, True)) for x in saved]
    for base, cotangent in joint.cotangents.items():
        cotangent.name = graph.names.fresh(f"grad_{names[base]}")
        inputs.append(Input(cotangent.name, cotangent.name, cotangent))
    for value, gradient in joint.gradients.items():
        if gradient and gradient.base not in joint.cotangents.values():
            gradient.base.name = f"grad_{names[value]}"

    declared = {item.value: item.value.shape for item in inputs}
    known = {size for shape in declared.values() for size in shape if size.is_Symbol}
    used = set(_symbols([[node.args, node.results] for node in nodes]))
    used |= set(_symbols([*declared, *joint.gradients.values()]))
    used |= {x for source in graph.sources.values() for x in source.free_symbols}
    if (used - known) & graph.unknown:
        raise InputError(
            "With --backward, a gradient cannot depend on a number that is read from a tensor, as "
            "by .item(), or on how many elements x[mask] picks. Keep the number a tensor, and "
            "choose with torch.where."
        )
    numbers = sorted(used - known - graph.sources.keys(), key=str)
    inputs += [Input(symbol.name, symbol.name, symbol) for symbol in numbers]
    second = dataclasses.replace(
        graph,
        inputs=inputs,
        nodes=nodes,
        result=tuple(joint.gradients.values()),
        mutations=[],
        declared=declared,
        unknown=graph.unknown - known,
        late=[],
    )
    backward = PassPartition(second)
    backward.settled |= shifted_values(forward)  # It subtracts the maxima that were saved.
    backward.exact = forward_pass.exact
    return Passes(first, backward.planned(routes), tuple(saved))


def _symbols(tree: Any) -> Iterator[Size]:
    for item in leaves(tree):
        if isinstance(item, sympy.Basic):
            yield from item.free_symbols
        elif isinstance(item, Value | View | Output):
            inner = {Value: "shape", View: "args", Output: "views"}[type(item)]
            yield from _symbols(getattr(item, inner))
