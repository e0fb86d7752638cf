"""Kernels of matmuls and convolutions: a tile sums in a loop, and then takes what follows."""

import math
from collections.abc import Sequence

import sympy

from tritonize.compiler.addresses import dense_offset, unit_axis
from tritonize.compiler.emit.frame import Group, as_multiple
from tritonize.compiler.emit.primitives import reduction_call
from tritonize.compiler.emit.rows import masked
from tritonize.compiler.emit.skeleton import Context, Printed, Skeleton
from tritonize.compiler.emit.statements import Scope
from tritonize.compiler.emit.text import comment, indented, tidy
from tritonize.compiler.expr import TRUE, Expr, walk
from tritonize.compiler.plan import Kernel, Store
from tritonize.graph.sizes import Axis, Size, axes_in, product

_OWN_NAMES = "slices depth phase k in_depth tile_row tile_col COLS DEPTH"
_MOST_UNROLLED = 32
_SUMMARIES = {
    "half": "One program a tile, on tensor cores.",
    "tf32": "One program a tile, in TF32 as the reference allows.",
    "tf32x3": "One program a tile, in full float32 from three TF32 products.",
    "stencil": "One program for ROWS pixels of COLS channels, a tap at a time.",
}


def print_product(kernel: Kernel, context: Context) -> Printed:
    return _Product(kernel, context).printed()


class _Product:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        assert kernel.tiling is not None
        self.kernel, self.tiling, self.context = kernel, kernel.tiling, context
        (self.dot,) = kernel.find("dot")
        self.kind, self.summed = self.dot.detail
        tiling, is_stencil = self.tiling, self.kind == "stencil"
        groups = [
            Group("batch", tiling.batch),
            Group("phase", tiling.phases),
            Group("row", tiling.rows, "in_rows", narrow=True),
            Group("col", tiling.cols, "in_cols", narrow=True),
            Group("split", tuple(filter(None, [kernel.split]))),
        ]
        if not is_stencil:
            groups.append(Group("k", self.summed, "in_depth", narrow=True))
        extents = {
            "slices": product(axis.size for axis in tiling.batch + tiling.phases),
            "depth": product(_most(axis) for axis in self.summed),
            "rows": groups[2].variable.size,
            "cols": groups[3].variable.size,
        }
        self.skeleton = Skeleton(kernel, context, groups, extents, _OWN_NAMES)
        self.printer, self.body = self.skeleton.printer, self.skeleton.body
        self.total = self.printer.name(self.dot, "total")
        self.loads = [each for each in walk(self.dot.args) if each.op == "load"]

    def printed(self) -> Printed:
        skeleton, parameters = self.skeleton, self.skeleton.parameters
        self._find_tile()
        if self.kind == "stencil":
            self._stencil_loops()
        else:
            self._dot_loop()
        # Triton compiles again for each pattern of sizes that are 1 or multiples of 16.
        idle = ["slices", *(parameters.ints.values() if self._is_packed else ())]
        idle += ["depth"] * (self.tiling.vector > 1) + ["rows"] * self._is_packed
        self._epilogue()
        kinds = {"stencil": "plan_stencil", "tf32x3": "plan_triple_dot"}
        plan, link = kinds.get(self.kind, "plan_dot"), self.context.link
        if reduces := self.tiling.reduces:
            side = f"{reduces.upper()!r}, {self.tiling.part}" if self.tiling.part else "'COLS'"
            plan = f"{link('with_side')}({link(plan)}, {side})"
        suffix = "convolution" if self.tiling.is_convolution else "matmul"
        settings = ["ROWS", "COLS", *["DEPTH"] * (self.kind != "stencil"), "ALIGN"]
        return skeleton.finish(
            suffix, plan, _SUMMARIES[self.kind], *settings, unspecialized=idle, notes=self._notes()
        )

    def _notes(self) -> list[str]:
        tiling = self.tiling
        notes = {
            "A matmul whose rows are pixels, whose columns are the result's channels, and whose "
            "`k` runs over taps and the input's channels.": (
                tiling.is_convolution and self.kind != "stencil"
            ),
            "A phase is the pixels that lie one stride apart, and so meet the same taps.": (
                tiling.phases
            ),
            f"A size that is written `n * {tiling.vector}` is passed in vectors of that many "
            "elements, so that Triton knows it to be a multiple.": tiling.vector > 1,
        }
        return [note for note, applies in notes.items() if applies]

    @property
    def _is_packed(self) -> bool:
        return self.tiling.is_convolution and self.tiling.vector > 1

    def _find_tile(self) -> None:
        """Programs that run together share what they read, and fill each other's cache lines."""
        tiling, begin = self.tiling, self.skeleton.begin
        begin(
            "rows = rows // ALIGN * ALIGN  # unchanged, but now known to be a multiple",
            "tile = tl.program_id(0)",
            "down = (rows - 1) // ROWS + 1",
            "across = (cols - 1) // COLS + 1",
        )
        if tiling.phases:
            phases = math.prod(axis.size for axis in tiling.phases)
            begin(f"tile, phase = tile // {phases}, (tile % {phases}).to(tl.int64)")
        for axis, value in tiling.scalars.items():
            name = self.printer.name(axis, axis.role or axis.name)
            self.body.add(f"{name} = {self.printer.index(value, self.body)}")
            self.skeleton.frame.groups.append(Group(name, (axis,)))
        if tiling.batch:
            begin("batch = (tile // (down * across)).to(tl.int64)")
        row, col = f"tile // across{' % down' * bool(tiling.batch)}", "tile % across"
        if tiling.is_convolution:
            begin(f"tile_row = {row}", f"tile_col = {col}")
        else:
            begin(f"tile_row, tile_col = tl.swizzle2d({row}, {col}, down, across, 8)")
        if self.kernel.split is not None:
            side = "tile_row" if tiling.reduces == "rows" else "tile_col"
            # What a tile without columns reduces to is stored through a pointer of that shape.
            begin(f"split = {side}{' + tl.zeros([1, 1], tl.int32)' * (not tiling.cols)}")
        begin(
            "row = tile_row.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]",
            f"col = {self._columns('[None, :]' if self.kind == 'stencil' else '[:, None]')}",
        )
        bounds = self.printer.text(tiling.bounds, self.body) if tiling.bounds is not TRUE else ""
        self.body.add(f"in_rows = (row < rows){' & ' * bool(bounds)}{bounds}")
        begin("in_cols = col < cols")

    @staticmethod
    def _columns(shape: str) -> str:
        return f"tile_col.to(tl.int64) * COLS + tl.arange(0, COLS){shape}"

    def _start(self, load: Expr) -> tuple[str, tuple[Size, ...]]:
        """Emit a pointer to the load's first term. Gives its name, and the index from there."""
        (buffer, index), printer = load.detail, self.printer
        first = tuple(place.xreplace(dict.fromkeys(self.summed, sympy.S.Zero)) for place in index)
        address = printer.address(buffer, first, self.body)
        if address.isidentifier():
            return address, index
        name = printer.name((load, "start"), f"{buffer.name}_start")
        self.body.add(f"{name} = {address}")
        return name, tuple(sympy.expand(a - b) for a, b in zip(index, first, strict=True))

    def _load(self, load: Expr, start: tuple[str, tuple[Size, ...]], scope: Scope) -> None:
        printer, (pointer, step) = self.printer, start
        offset = tidy(printer.offset(load.detail[0], step, scope))
        masks = printer.mask(load.axes)
        masks += [printer.typed(load.args[0], scope)] * (load.args[0] is not TRUE)
        options = f", mask={' & '.join(masks)}, other=0.0" * bool(masks)
        offset = f" + ({offset})" * (offset != "0")
        scope.known[load] = printer.name(load)
        scope.add(f"{scope.known[load]} = tl.load({pointer}{offset}{options})")

    def _begin_sum(self) -> None:
        origin = self.printer.origin(self.dot)
        self.body.lines += ["", *comment(origin.text if origin else "")]
        self.body.lines.append(f"{self.total} = tl.zeros([ROWS, COLS], tl.float32)")

    def _dot_loop(self) -> None:
        printer, parameters, depth = self.printer, self.skeleton.parameters, "depth"
        parameters.vector = self.tiling.vector  # Triton must see it, to make the loads wide.
        if parameters.vector > 1 and not (vectors := self.tiling.depth / parameters.vector).is_Atom:
            parameters.preferred[vectors] = "depth_vectors"
        starts = [self._start(load) for load in self.loads]
        if self.tiling.phases or self.tiling.vector > 1:
            depth = printer.name((self.dot, "length"), "terms")
            self.body.add(f"{depth} = {printer.index(self.tiling.depth, self.body)}")
        (group,) = self.skeleton.frame.touched(self.summed)
        scope = Scope(self.body, group)
        scope.add("k = start + tl.arange(0, DEPTH).to(tl.int64)[None, :]")
        scope.add(f"in_depth = k < {depth}")
        for load, start in zip(self.loads, starts, strict=True):
            self._load(load, start, scope)
        a, *b = (printer.text(arg, scope) for arg in self.dot.args)
        turned = ", ".join(f"{name}.T" for name in b)
        if self.kind == "tf32x3":  # Tensor cores round their own sums towards zero.
            scope.add(printer.linked(f"{self.total} += {{dot_tf32x3}}({a}, {turned})"))
        else:
            scope.add(f"{self.total} = tl.dot({a}, {turned}, {self.total})")
        self._begin_sum()
        self.body.lines += [f"for start in range(0, {depth}, DEPTH):", *indented(scope.lines), ""]
        across = f"col = {self._columns('[None, :]')}  # now across the tile"
        self.skeleton.begin(across, "in_cols = col < cols")
        for axis in self.tiling.cols:
            self.body.known.pop(axis, None)
        parameters.vector = 1

    def _stencil_loops(self) -> None:
        printer, frame = self.printer, self.skeleton.frame
        starts = [self._start(load) for load in self.loads]
        names = [printer.name(axis, axis.role or "tap") for axis in self.summed]
        frame.groups += [Group(n, (axis,)) for n, axis in zip(names, self.summed, strict=True)]
        scope = Scope(self.body)
        for load, start in zip(self.loads, starts, strict=True):
            self._load(load, start, scope)
        x, weight = (printer.text(arg, scope) for arg in self.dot.args)
        scope.add(f"{self.total} += {x} * {weight}")
        lines = self._nested(names, scope.lines)
        # A phase may have no taps at all.
        if self.tiling.phases and axes_in(self.tiling.depth):
            any_taps = tidy(f"{printer.index(self.tiling.depth, self.body)} > 0")
            lines = [f"if {any_taps}:", *indented(lines)]
        self._begin_sum()
        self.body.lines += [*lines, ""]

    def _nested(self, names: Sequence[str], lines: list[str]) -> list[str]:
        unrolled = 1
        for name, axis in reversed(list(zip(names, self.summed, strict=True))):
            unrolled *= int(axis.size) if axis.size.is_Integer else _MOST_UNROLLED + 1
            loop = "tl.static_range" if unrolled <= _MOST_UNROLLED else "range"
            count = tidy(self.printer.index(axis.size, self.body))
            counter = self.printer.name((axis, "counter"), f"{name}_number")
            widened = f"{name} = tl.cast({counter}, tl.int64)"
            lines = [f"for {counter} in {loop}({count}):", *indented([widened, *lines])]
        return lines

    def _epilogue(self) -> None:
        printer, body = self.printer, self.body
        body.known = {key: name for key, name in body.known.items() if isinstance(key, Axis)}
        body.known[self.dot], body.origin = self.total, printer.origin(self.dot)
        down = self.tiling.reduces == "rows"

        def reduce(reduction: Expr, scope: Scope) -> str:
            block = masked(printer, reduction, scope, "in_rows" if down else "in_cols")
            text = printer.linked(reduction_call(reduction, block, int(not down), keep=True))
            return text + ".to(tl.int64)" * (reduction.detail[0] == "count")

        printer.reduce = reduce
        printer.store(self.kernel.stores, body)
        places = [k for k, line in enumerate(body.lines) if line.startswith("tl.store(")]
        for k, store in zip(places, self.kernel.stores, strict=True):
            if self._hides_its_direction(store):
                along = f"{self.context.link('store_along')}(0, "
                body.lines[k] = body.lines[k].replace("tl.store(", along, 1)

    def _hides_its_direction(self, store: Store) -> bool:
        """Whether a tile's rows run along memory in a way that Triton cannot prove."""
        tiling, offset = self.tiling, dense_offset(store.buffer, store.index)
        if offset is None or not (tiling.cols and store.axes >= {*tiling.rows, *tiling.cols}):
            return False
        is_along_rows = unit_axis(store.buffer, store.index) not in tiling.cols
        return is_along_rows and not as_multiple(offset, tiling.rows)


def _most(axis: Axis) -> Size:
    """Its size, in the phase that has the most taps."""
    return axis.size.xreplace({count: count.size - 1 for count in axes_in(axis.size)})
