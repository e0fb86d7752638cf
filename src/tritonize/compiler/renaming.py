"""Better names for the buffers that the user gave none, once the plan shows what each is for."""

import re
from collections.abc import Container, Iterator

from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Buffer
from tritonize.compiler.plan import Kernel, Plan, uncast

_RESULT = re.compile(r"out\d+")
_PARTIAL = re.compile(r"partial_(sum|prod|max|min|count)\d*")
_UNTELLING = re.compile(r"(\w+_)?out\d*|(partial|saved)_\w+")


def rename_buffers(plan: Plan, named: Container[Buffer]) -> None:
    """`named` are those that hold a tensor with a name of its own."""
    kept = set(_naming_kernels(plan))
    for kernel in plan.kernels():
        for buffer, wish in _wishes(kernel, named):
            if buffer not in kept:
                kept.add(buffer)
                buffer.name = plan.graph.names.fresh(wish)


def _wishes(kernel: Kernel, named: Container[Buffer]) -> Iterator[tuple[Buffer, str]]:
    for store in kernel.stores:
        value = uncast(store.value)
        name = kernel.labels.get(value, Label()).name
        if name and store.buffer not in named and _RESULT.fullmatch(store.buffer.name):
            yield store.buffer, f"{name}_out"
        combines = value.op == "reduce" and value.args[0].op == "load"
        if combines and not _UNTELLING.fullmatch(store.buffer.name):
            partial = value.args[0].detail[0]
            if partial not in named and _PARTIAL.fullmatch(partial.name):
                yield partial, f"partial_{store.buffer.name}"


def _naming_kernels(plan: Plan) -> Iterator[Buffer]:
    """The second kernel of a shape is named after its first store, and is tuned by that name."""
    shapes = set()
    for kernel in plan.kernels():
        shape = kernel.split is not None, kernel.shares is not None
        if shape in shapes:
            yield kernel.stores[0].buffer
        shapes.add(shape)
