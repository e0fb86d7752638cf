"""Decide what is stored. Everything else is inlined into the kernels that need it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, NotInlinedError, Reader, UnsupportedError
from tritonize.compiler.expr import Buffer
from tritonize.compiler.kernels import kernel_for, merged
from tritonize.compiler.library import FUNCTIONS, VIEWS
from tritonize.compiler.lower import lower, op_name, scans
from tritonize.compiler.lower.layout import source_index
from tritonize.compiler.plan import Kernel, LibraryCall, Plan, Ref, Step, TorchCall
from tritonize.compiler.products.attention import is_plain_attention, written_out
from tritonize.compiler.products.convolutions import lower_gemm, lower_stencil
from tritonize.compiler.products.epilogues import fused
from tritonize.compiler.products.factors import Product
from tritonize.compiler.products.matmuls import lower_matmul
from tritonize.compiler.products.routes import Route, Routes
from tritonize.compiler.products.vendor import around_vendor
from tritonize.compiler.renaming import rename_buffers
from tritonize.compiler.repeats import is_better_copied, worth_storing
from tritonize.compiler.rounding import added_halves, exact_values, rounded_values, shifted_values
from tritonize.compiler.splitting import can_split, is_starved, is_starved_scan, split
from tritonize.graph.nodes import Graph, Node, Output, Value, View, leaves, map_leaves
from tritonize.graph.views import shape_after

# How far back a kernel looks for one to join, besides its source, and how large that may grow.
_LOOKBACK = 8
_MOST_STORES = 12
_UNTELLING = ("temporary", "view", "sum", "max", "min", "count")
_PRODUCTS = {Route.MATMUL: lower_matmul, Route.GEMM: lower_gemm, Route.STENCIL: lower_stencil}


class Partition:
    """It adds names, sizes and assumptions to the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = graph.names
        self.plan = Plan(graph, {})
        self.arrays: dict[Value, Array] = {}
        self.buffers: dict[Array, Buffer] = {}
        self.views: dict[Value, tuple[Value, View]] = {}
        self.inlined: set[Array] = set()
        self.held: Kernel | None = None
        """A reduction that waits to be placed, since the next may share its pass."""
        self.rounded = rounded_values(graph)
        self.exact = exact_values(graph)
        self.settled = shifted_values(graph.nodes) | added_halves(graph)
        arguments = [
            x.args if isinstance(x, View) else x for n in graph.nodes for x in leaves(n.args)
        ]
        self.symbols_in_ops = {
            s for x in leaves(arguments) for n in _sizes(x) for s in n.free_symbols
        }
        self.symbols_in_ops |= {s for condition in graph.late for s in condition.free_symbols}
        for item in graph.inputs:
            if isinstance(item.value, Value):
                self.plan.inputs[item.value] = self._given(item.value, item.name, item.dense)

    def planned(self, routes: Routes) -> Plan:
        plan, graph = self.plan, self.graph
        plan.routes = {node: routes[node] for node in graph.nodes if node in routes}
        self.add_all(routes)
        self.add_results()
        returned = {s for x in leaves(graph.result) for n in _sizes(x) for s in n.free_symbols}
        plan.items = {symbol: ref for symbol, ref in plan.items.items() if symbol in returned}
        drop_unread_stores(plan)
        _update_in_place(plan)
        self.schedule()
        rename_buffers(plan, {self.buffers[array] for array in self.buffers if array.name})
        return plan

    def add_all(self, routes: Routes) -> None:
        for node in self.graph.nodes:
            self.add_by(routes.get(node), node)

    def add_results(self, also: Sequence[Value] = ()) -> None:
        plan = self.plan
        for output in leaves(self.graph.result):
            if isinstance(output, Output) and output.base not in plan.inputs:
                plan.outputs[output.base] = self.ref(output.base, "out")
        for value in also:
            if value not in plan.inputs and value not in plan.outputs:
                plan.outputs[value] = self.ref(value, "saved")
        for mutation in self.graph.mutations:
            target = plan.inputs[mutation.target]
            for views, value in mutation.parts:
                buffer = self.stored(self.arrays[value], f"new_{target.name}", rename=True)
                plan.updates[buffer] = Ref(target, views)

    def schedule(self) -> None:
        steps = self.plan.steps
        self.plan.steps = [part for step in steps for part in _split_if_starved(step, self.graph)]

    def add_by(self, route: Route | None, node: Node) -> None:
        if route is Route.MATMUL and is_plain_attention(node, self.graph):
            parts = written_out(node, self.graph)
            self.settled |= shifted_values(parts)
            for part in parts:
                self.add_by(route if part.name == "matmul" else None, part)
        elif route in _PRODUCTS:
            array = self.arrays[node.results[0]] = _PRODUCTS[route](node, self.arrays, self.graph)
            array.is_rounded = node.results[0] in self.rounded
        elif route in (Route.CHANNELS_LAST, Route.VENDOR_CONVOLUTION):
            for part in around_vendor(node, self.graph, route is Route.CHANNELS_LAST):
                self.add(part)
        else:
            self.add(node)

    def add(self, node: Node) -> None:
        if node.name in FUNCTIONS or node.name in VIEWS:
            self._call_library(node)
            return
        if node.name == "view":
            self.views[node.results[0]] = node.args["self"], node.args["view"]
        if node.name == "item":
            # The caller reads it last, when an input that it views may have been updated.
            source = node.args["self"]
            is_view = source in self.views or source in self.plan.inputs
            tensor = Array(source.shape, source.dtype, lambda r, i: r(self.arrays[source], i))
            ref = Ref(self.stored(tensor, "item")) if is_view else self.ref(source)
            self.plan.items[node.results[0]] = ref
            if node.results[0] not in self.symbols_in_ops:
                return
        try:
            is_slow = op_name(node) in scans.LOWERINGS and is_starved_scan(node, self.graph)
            if is_slow or is_better_copied(node, self.graph):
                raise UnsupportedError
            self.arrays.update(zip(node.results, lower(node, self.arrays, self._seed), strict=True))
            for value in node.results:
                self.arrays[value].is_rounded = value in self.rounded
                self.arrays[value].is_exact = value in self.exact
                self.arrays[value].is_settled = value in self.settled
        except UnsupportedError:
            args = map_leaves(node.args, lambda x: self.ref(x) if isinstance(x, Value) else x)
            wish = node.name.partition(".")[0].rpartition(":")[2]
            results = [
                self._given(x, self.names.fresh(x.name or wish)) if isinstance(x, Value) else x
                for x in node.results
            ]
            self.plan.steps.append(TorchCall(node, args, results))

    def _call_library(self, node: Node) -> None:
        args = map_leaves(node.args, lambda x: self.ref(x) if isinstance(x, Value) else x)
        wish, results = (FUNCTIONS | VIEWS)[node.name], []
        source = args["self"] if node.name in VIEWS else None
        for value in node.results:
            if source is None:
                value.order = tuple(range(len(value.shape)))
            results.append(self._given(value, self.names.fresh(value.name or wish)))
            results[-1].strided = source is not None and not _is_contiguous(source, results[-1])
        self.plan.steps.append(LibraryCall(node, args, results))

    def _given(self, value: Value, name: str, dense: bool = True) -> Buffer:
        """A tensor whose strides someone else chooses."""
        array = self.arrays[value] = Array(value.shape, value.dtype, None, value.order, name)
        order = value.order if dense else None
        buffer = self.buffers[array] = Buffer(name, value.shape, value.dtype, order, strided=True)
        return buffer

    def _seed(self) -> Array:
        if self.plan.seeds is None:
            self.plan.seeds = Buffer(self.names.fresh("seeds"), (sympy.S.Zero,), torch.int64, (0,))
        seeds = self.plan.seeds
        (place,) = seeds.shape
        seeds.shape = (place + 1,)
        whole = Array((sympy.S.Infinity,), torch.int64, None)
        self.buffers[whole] = seeds
        return Array((), torch.int64, lambda read, index: read(whole, [place]), name="seed")

    def ref(self, value: Value, wish: str | None = None) -> Ref:
        """`value` as a tensor. A view of something that is stored anyway costs no kernel."""
        if self.arrays[value] not in self.buffers and value in self.views:
            base, view = self.views[value]
            if view.kind in ("permute", "reshape", "expand") or self._is_at_hand(base):
                inner = self.ref(base, value.name or wish)
                return Ref(inner.buffer, (*inner.views, view))
        return Ref(self.stored(self.arrays[value], wish))

    def _is_at_hand(self, value: Value) -> bool:
        viewed = value in self.views and self._is_at_hand(self.views[value][0])
        return viewed or self.arrays[value] in self.buffers

    def stored(
        self, array: Array, wish: str | None = None, rename: bool = False, hold: bool = False
    ) -> Buffer:
        if array in self.buffers:
            return self.buffers[array]
        name = self.names.fresh(wish if wish and rename else self._name(array, wish))
        order = array.order or tuple(range(len(array.shape)))
        buffer = Buffer(name, array.shape, array.dtype, order, purpose=array.purpose)
        while True:
            read = self.reader()
            try:
                if isinstance(array, Product):
                    kernel = array.kernel(buffer, read)
                else:
                    kernel = kernel_for(array, buffer, read)
                if repeated := worth_storing(kernel, array, self.graph):
                    raise NotInlinedError(repeated)
                self._require_enough_rows(kernel, array)
                break
            except NotInlinedError as error:
                labels = {label.owner: label.name for label in read.labels.values()}
                for needed in error.arrays:
                    self.stored(needed, labels.get(needed), hold=True)
                self._release()
        self.inlined.update(read.reads)
        self.buffers[array] = buffer
        both = self.held and kernel.inner and self.merged(self.held, kernel)
        if both and self._can_run(both):
            self.held, kernel = None, both
        self._release()
        if hold and kernel.inner:
            self.held = kernel
        else:
            self._place(kernel)
        return buffer

    def _name(self, array: Array, wish: str | None) -> str:
        """After `x = conv(x)` the name is taken, and the op tells the two apart."""
        if not array.name or array.name not in self.names.taken:
            return array.name or wish or f"{array.op}_out"
        if wish == "out":
            return wish
        return array.name if array.op in _UNTELLING else f"{array.name}_{array.op}"

    def reader(self) -> Reader:
        return Reader(self.buffers, self.inlined)

    def merged(self, first: Kernel, second: Kernel) -> Kernel | None:
        are_numbers = not any(x.outer or x.inner for x in (first, second))
        return merged(first, second, are_small=are_numbers)

    def _release(self) -> None:
        if self.held:
            self._place(self.held)
            self.held = None

    def _can_run(self, kernel: Kernel) -> bool:
        """Only a kernel of one pass can be split, so a starved one must not have more."""
        if kernel.find("scan"):
            return not kernel.find("reduce") or not is_starved(kernel, self.graph)
        return not kernel.inner or can_split(kernel) or not is_starved(kernel, self.graph)

    def _require_enough_rows(self, kernel: Kernel, target: Array) -> None:
        if not self._can_run(kernel):
            scanned = kernel.owners(kernel.find("scan"), target)
            raise NotInlinedError(scanned or kernel.owners(kernel.find("reduce"), target))

    def _place(self, kernel: Kernel) -> None:
        steps, reads = self.plan.steps, kernel.reads()
        for k, step in reversed(list(enumerate(steps))):
            is_source = bool(step.writes() & reads)
            is_near = is_source or k >= len(steps) - _LOOKBACK
            if is_near and isinstance(step, Kernel) and len(step.stores) < _MOST_STORES:
                if step.tiling and (parts := fused(step, kernel, self.graph)):
                    steps[k : k + 1] = parts
                    return
                both = None if step.tiling or kernel.tiling else self.merged(step, kernel)
                if both and self._can_run(both):
                    steps[k] = both
                    return
            if is_source or (isinstance(step, TorchCall) and step.symbols() & self.graph.unknown):
                break
        steps.append(kernel)


def _split_if_starved(step: Step, graph: Graph) -> Sequence[Step]:
    if (
        isinstance(step, Kernel)
        and step.inner
        and not (step.find("scan") or step.shares or step.combines)
    ):
        return split(step, graph) if is_starved(step, graph) else [step]
    return [step]


def _is_contiguous(source: Ref, view: Buffer) -> bool:
    """Whether a view between complex numbers and their parts is known to be."""
    orders = [list(buffer.order or ()) for buffer in (source.buffer, view)]
    return not (source.views or source.buffer.strided) and all(x == sorted(x) for x in orders)


def _sizes(item: Any) -> tuple[Any, ...]:
    return item.shape if isinstance(item, Value) else (item,) * isinstance(item, sympy.Basic)


def drop_unread_stores(plan: Plan) -> None:
    """A value that was stored for a kernel which then joined its producer is never loaded."""
    needed = plan.results()
    kept = []
    for step in reversed(plan.steps):
        if isinstance(step, Kernel):
            stores = tuple(store for store in step.stores if store.buffer in needed)
            step = dataclasses.replace(step, stores=stores)
        if type(step) is TorchCall or step.writes() & needed:
            needed |= step.reads()
            kept.append(step)
    plan.steps = kept[::-1]


def _update_in_place(plan: Plan) -> None:
    """Store straight into an input if each element's old value is last read where it is written."""
    for k, step in enumerate(plan.steps):
        for store in step.stores if isinstance(step, Kernel) else ():
            target = plan.updates.get(store.buffer)
            if target is None or any(target.buffer in s.reads() for s in plan.steps[k + 1 :]):
                continue
            # Several slices of one input may overlap, and copies at the end keep their order.
            if sum(ref.buffer is target.buffer for ref in plan.updates.values()) > 1:
                continue
            shapes = [target.buffer.shape]
            for view in target.views:
                shapes.append(shape_after(view, shapes[-1]))
            index = store.index
            for view, source, shape in reversed(
                list(zip(target.views, shapes, shapes[1:], strict=False))
            ):
                index = source_index(view, index, shape, source)
            assert isinstance(step, Kernel)
            if all(at == index for buffer, at in step.accesses() if buffer is target.buffer):
                store.buffer.strided = True
                plan.in_place.add(store.buffer)
