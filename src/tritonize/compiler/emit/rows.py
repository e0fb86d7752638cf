"""Kernels that reduce: with each row in registers, or in a loop over its blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy

from tritonize.compiler.arrays import Label
from tritonize.compiler.emit.frame import Group
from tritonize.compiler.emit.lanes import LaneSkeleton
from tritonize.compiler.emit.pairs import all_pairs, kind_of, tally, with_reciprocals
from tritonize.compiler.emit.primitives import accumulation, reduction_call, triton_type
from tritonize.compiler.emit.skeleton import Context, Printed, Skeleton
from tritonize.compiler.emit.statements import Printer, Scope, as_stored
from tritonize.compiler.emit.text import indented, tidy
from tritonize.compiler.expr import Expr, identity, load, position, walk, where
from tritonize.compiler.plan import Kernel, Store
from tritonize.compiler.traffic import in_memory_order, reads_windows, reduces_columns
from tritonize.graph.sizes import Size, axes_in, flatten, python
from tritonize.runtime.plans import fits_registers

LONGEST_RESIDENT_COLUMN = 256
LONGEST_SWEPT_ROW = 8192
DOWN_COLUMNS = "It works on the transpose, so each `row` here is a column in memory."
_SWEEP_NAMES = "share shares stages turn STAGES"


def print_reduction(kernel: Kernel, context: Context) -> list[Printed]:
    """The variants, the first with the condition that chooses it."""
    if kernel.shares is not None:
        return _sweeps(kernel, context)
    columns = reduces_columns(kernel)
    looped = _looped_columns if columns else _looped_rows
    kernel = with_reciprocals(in_memory_order(kernel, context.graph))
    if kernel.split is not None or (kernel.combines and columns):
        return [looped(kernel, context)]
    if kernel.combines:
        return [_resident(kernel, context, columns)]
    # Each tensor that is held for the whole row takes its share of the registers.
    held = [e for e in kernel.find("load") if e.axes >= {*kernel.outer, *kernel.inner}]
    most = 2**14 >> (sum(max(each.dtype.itemsize, 4) for each in held) > 8)
    if kernel.cols.is_Integer:
        cols = int(kernel.cols)
        fits = cols <= LONGEST_RESIDENT_COLUMN if columns else fits_registers(cols, most)
        return [_resident(kernel, context, columns) if fits else looped(kernel, context)]
    resident = _resident(kernel, context, columns)
    if columns:
        resident.condition = tidy(f"{python(kernel.cols)} <= {LONGEST_RESIDENT_COLUMN}")
    else:
        resident.condition = tidy(
            f"{context.link('fits_registers')}({python(kernel.cols)}, {most})"
        )
    return [resident, looped(kernel, context)]


def row_skeleton(
    kernel: Kernel, context: Context, columns: bool, masks: Sequence[str | None]
) -> Skeleton:
    groups = [Group("row", kernel.outer, masks[0]), Group("col", kernel.inner, masks[1])]
    # The extent that runs along memory goes last, since its alignment is part of the size class.
    extents = {"rows": kernel.rows, "cols": kernel.cols}
    extents = dict(reversed(extents.items())) if columns else extents
    if kernel.split is not None:
        groups.append(Group("split", (kernel.split,)))
        extents = {"splits": kernel.split.size} | extents
    if kernel.shares is not None:
        groups.append(Group("share", (kernel.shares,)))
        extents = {"shares": kernel.shares.size} | extents
    tile = (groups[1], groups[0]) if columns else (groups[0], groups[1])
    own = "" if kernel.shares is None else _SWEEP_NAMES
    return LaneSkeleton(kernel, context, groups, extents, tile, own)


def _identity(reduction: Expr) -> Expr:
    return identity(reduction.detail[0], reduction.dtype)


def masked(printer: Printer, reduction: Expr, scope: Scope, mask: str) -> str:
    """The block to reduce, with lanes beyond the row made harmless."""
    value = printer.typed(reduction.args[0], scope)
    if reduction.detail[0] == "count":
        return f"({value} & {mask}).to(tl.int32)"
    return f"tl.where({mask}, {value}, {printer.text(_identity(reduction), scope)})"


def _resident(kernel: Kernel, context: Context, columns: bool) -> Printed:
    skeleton = resident_skeleton(kernel, context, columns)
    skeleton.printer.store(kernel.stores, skeleton.body)
    kind = "columns" if columns else "rows"
    plan = f"plan_window_{kind}" if reads_windows(kernel) else f"plan_{kind}"
    return skeleton.finish(kind, plan, resident_summary(kernel, columns), "ROWS", "BLOCK")


def resident_summary(kernel: Kernel, columns: bool) -> str:
    if columns:
        return f"Holds ROWS whole columns in registers. {DOWN_COLUMNS}"
    return "Holds ROWS whole rows in registers." if kernel.outer else "Holds the row in registers."


def resident_skeleton(kernel: Kernel, context: Context, columns: bool) -> Skeleton:
    is_tile = bool(kernel.outer)
    in_cols = "in_cols" if is_tile else "inside"
    skeleton = row_skeleton(kernel, context, columns, ["(row < rows)", in_cols])
    printer = skeleton.printer
    down, along = ("[None, :]", "[:, None]") if columns else ("[:, None]", "[None, :]")
    if is_tile:
        printer.whole_mask = "inside"
        skeleton.begin(
            f"row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS){down}",
            f"col = tl.arange(0, BLOCK).to(tl.int64){along}",
            "in_cols = col < cols",
            "inside = (row < rows) & in_cols",
        )
    else:
        skeleton.begin("col = tl.arange(0, BLOCK).to(tl.int64)", "inside = col < cols")

    def reduce(reduction: Expr, scope: Scope) -> str:
        block = masked(printer, reduction, scope, in_cols)
        text = reduction_call(reduction, block, int(is_tile and not columns), keep=is_tile)
        return printer.linked(text) + ".to(tl.int64)" * (reduction.detail[0] == "count")

    printer.reduce = reduce
    return skeleton


def _sweeps(kernel: Kernel, context: Context) -> list[Printed]:
    """Each program takes many rows, and sums down their columns as well."""
    if kernel.cols.is_Integer:
        fits = kernel.cols <= LONGEST_SWEPT_ROW
        return [(_resident_sweep if fits else _looped_sweep)(kernel, context)]
    resident = _resident_sweep(kernel, context)
    resident.condition = tidy(f"{python(kernel.cols)} <= {LONGEST_SWEPT_ROW}")
    return [resident, _looped_sweep(kernel, context)]


def _resident_sweep(kernel: Kernel, context: Context) -> Printed:
    skeleton = resident_skeleton(kernel, context, columns=False)
    printer, body, sums = skeleton.printer, skeleton.body, kernel.column_sums
    body.lines.clear()
    skeleton.begin(
        "share = tl.program_id(0).to(tl.int64)",
        "# As a whole tile, what is loaded once is dealt out to the threads as the rows are.",
        "col = tl.arange(0, BLOCK).to(tl.int64)[None, :].broadcast_to(ROWS, BLOCK)",
        "in_cols = col < cols",
    )
    stores = [store for store in kernel.stores if store not in sums]
    terms = [store.value.args[0] for store in sums]
    roots = [*(as_stored(store) for store in stores), *terms]
    printer.hoist(roots, body, kernel.outer)
    names = [printer.name(store.buffer, store.buffer.name) for store in sums]
    for name, term in zip(names, terms, strict=True):
        body.add(f"{name} = tl.zeros([ROWS, BLOCK], {triton_type(term.dtype)})")

    scope = Scope(body, skeleton.frame.groups[0])
    scope.add("row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]")
    scope.add("inside = (row < rows) & in_cols")
    printer.prepare(roots, scope)
    for name, term, store in zip(names, terms, sums, strict=True):
        scope.add(f"{name} += tl.where(inside, {printer.typed(term, scope)}, 0)", store.origin)
    printer.store(stores, scope)
    held = [e for e in kernel.find("load") if e.axes >= {*kernel.outer, *kernel.inner}]
    size = sum(each.dtype.itemsize for each in held) or 1
    body.lines += [
        "",
        "# The next rows load while these are worked on, as far as 64 KiB of shared memory allow.",
        f"stages: tl.constexpr = min(STAGES, 1 + {2**16 // size} // (ROWS * BLOCK))",
        "for block in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=stages):",
        *indented(scope.lines),
    ]
    body.add("col = tl.arange(0, BLOCK).to(tl.int64)[None, :]")
    for name, store in zip(names, sums, strict=True):
        address = printer.address(store.buffer, store.index, body)
        body.add(f"tl.store({address}, tl.sum({name}, axis=0, keep_dims=True), mask=col < cols)")
    summary = "Programs take turns at ROWS whole rows, and each sums down the columns of its own."
    return skeleton.finish("sweep", "plan_sweep", summary, "ROWS", "BLOCK", "STAGES")


def _looped_sweep(kernel: Kernel, context: Context) -> Printed:
    """Rows too long for registers: a program keeps its column sums in memory."""
    assert kernel.shares is not None
    row = flatten(kernel.outer, [axis.size for axis in kernel.outer])
    has_begun = position(row) >= position(kernel.shares.size)

    def running(store: Store) -> Store:
        before = where(has_begun, load(store.buffer, store.index, has_begun), 0)
        return dataclasses.replace(store, value=before + store.value.args[0])

    stores = tuple(running(x) if x in kernel.column_sums else x for x in kernel.stores)
    labels = kernel.labels | {has_begun: Label("has_stored_sums")}
    return _looped_rows(dataclasses.replace(kernel, stores=stores, labels=labels), context)


def _tallies(kernel: Kernel, paired: dict[Expr, Expr]) -> dict[Expr, Expr]:
    """The counts that a pair of moments keeps anyway, each with the first of that pair."""
    totals = [first for first, second in paired.items() if kind_of(first, second) == "moments"]
    counts = {tally(total): total for total in totals if tally(total) not in paired}
    return counts if kernel.split is not None else {}


def _passes(kernel: Kernel, paired: dict[Expr, Expr]) -> list[list[Expr]]:
    """The reductions of each pass over a row. The second of a pair rides with the first."""
    level: dict[Expr, int] = {}
    for expr in walk(store.value for store in kernel.stores):
        level[expr] = max((level[arg] for arg in expr.args), default=0)
        level[expr] += expr.op == "reduce" and expr not in paired.values()
    reductions = [r for r in kernel.find("reduce") if r not in _tallies(kernel, paired)]
    return [
        [reduction for reduction in reductions if level[reduction] == number]
        for number in sorted({level[reduction] for reduction in reductions})
    ]


@dataclass(frozen=True)
class _Pair:
    """Two reductions in one loop. Each method gives the statements in the loop, and after it."""

    printer: Printer
    first: Expr
    second: Expr
    scope: Scope
    mask: str

    def by_block(self, body: Scope) -> tuple[list[str], list[str]]:
        """The state is scalar, and each block is reduced as it comes."""
        one, other = self.printer.name(self.first), self.printer.name(self.second)
        state, kind = f"{one}, {other}", kind_of(self.first, self.second)
        if kind == "exponentials":
            return [f"{state} = {{add_exponentials}}({state}, {self._terms()})"], [
                f'{other} = tl.where({one} == -float("inf"), float("nan"), {other})'
            ]
        if kind == "moments":
            state = f"{self._seen(body)}, {state}"
            return [f"{state} = {{add_moments}}({state}, {self._value()}, inside, length)"], []
        terms, best, at = (self.printer.name((self.first, x), x) for x in ("terms", "best", "spot"))
        return [
            f"{terms} = {self._terms()}",
            f"{best} = {reduction_call(self.first, terms, 0, keep=False)}",
            f"{at} = tl.min({{places_of}}({best}, {terms}, {self._places()}), axis=0)",
            self._keep_best(state, best, at),
        ], []

    def by_lane(self, body: Scope) -> tuple[list[str], list[str]]:
        """Each lane of a tile has its own state, and they are merged once."""
        one, other = self.printer.name(self.first), self.printer.name(self.second)
        state, kind = f"{one}, {other}", kind_of(self.first, self.second)
        if kind == "place":
            best = self.printer.name((self.first, "best"), "best")
            return [self._keep_best(state, self._terms(), self._places())], [
                f"{best} = {reduction_call(self.first, one, 0, keep=True)}",
                f"{other} = tl.min({{places_of}}({best}, {state}), axis=0, keep_dims=True)",
                f"{one} = {best}",
            ]
        if kind == "moments":
            state = f"{self._seen(body)}, {state}"
            body.add("length = tl.full([], BLOCK, tl.int64)")
            return [
                f"{state} = {{add_lane_moments}}({state}, {self._value()}, {self.mask})",
                "length = cols - tl.cast(block, tl.int64) * BLOCK",
            ], [f"{state} = {{merge_moments}}({state}, length)"]
        update = f"{state} = {{add_lane_exponentials}}({state}, {self._terms()})"
        return [update], [f"{state} = {{merge_exponentials}}({state})"]

    def _value(self) -> str:
        return self.printer.typed(self.first.args[0], self.scope)

    def _terms(self) -> str:
        return masked(self.printer, self.first, self.scope, self.mask)

    def _places(self) -> str:
        place = self.printer.typed(self.second.args[0].args[1], self.scope)
        return f"tl.where({self.mask}, {place}, 2**63 - 1)"

    def _keep_best(self, state: str, value: str, place: str) -> str:
        largest = self.first.detail[0] == "max"
        return f"{state} = {{keep_best}}({state}, {value}, {place}, LARGEST={largest})"

    def _seen(self, body: Scope) -> str:
        seen = self.printer.name((self.first, "seen"), "seen")
        body.add(f"{seen} = tl.full([], 0, {triton_type(self.first.dtype)})")
        return seen


def emit_loops(
    skeleton: Skeleton,
    paired: dict[Expr, Expr],
    loop: Callable[[Scope, bool], list[str]],
    accumulator: str | None,
) -> int:
    """Emit a loop for each pass, and one for stores that must wait for them. Return how many.

    `loop(scope, backwards)` wraps a body. `accumulator` is the shape of a running block, which is
    reduced once after the loop; with None, each block is reduced to a scalar as it comes.
    """
    kernel, printer, body = skeleton.kernel, skeleton.printer, skeleton.body
    (col,) = skeleton.frame.touched(kernel.inner)
    assert col.mask is not None
    full = [store for store in kernel.stores if store.axes & set(kernel.inner)]
    passes = _passes(kernel, paired)
    waits = not passes or any(map(_must_wait, full))
    count = len(passes) + bool(full and waits)

    def new_scope(number: int, roots: list[Expr]) -> Scope:
        printer.hoist(roots, body, kernel.inner)
        body.lines.append("")
        # The next pass starts where this one ends, and so finds its first blocks in L2.
        eviction = None if count == 1 else "evict_first" if number == count - 1 else "evict_last"
        return Scope(body, col, eviction=eviction)

    for number, reductions in enumerate(passes):
        leaders = [reduction for reduction in reductions if reduction not in paired.values()]
        terms = [reduction.args[0] for reduction in leaders]
        stores = full if number == count - 1 else []
        scope = new_scope(number, [*terms, *(store.value for store in stores)])
        printer.prepare(terms, scope)
        endings = []
        for reduction in leaders:
            if reduction in paired:
                pair = _Pair(printer, reduction, paired[reduction], scope, col.mask)
                updates, ending = pair.by_lane(body) if accumulator else pair.by_block(body)
            else:
                name, block = printer.name(reduction), masked(printer, reduction, scope, col.mask)
                block = block if accumulator else reduction_call(reduction, block, 0, keep=False)
                updates = [accumulation(reduction, name, block)]
                whole = reduction_call(reduction, name, 0, keep=True)
                ending = [f"{name} = {whole}"] * bool(accumulator)
            for update in updates:
                scope.add(printer.linked(update), printer.origin(reduction))
            endings += ending
        printer.store(stores, scope)
        for reduction in reductions:
            start, dtype = printer.text(_identity(reduction), body), triton_type(reduction.dtype)
            body.add(f"{printer.name(reduction)} = tl.full({accumulator or []}, {start}, {dtype})")
        body.lines += loop(scope, number % 2 == 1)
        for statement in endings:
            body.add(printer.linked(statement))
        body.known |= {reduction: printer.name(reduction) for reduction in reductions}
        body.origin = None
        body.quoted |= scope.quoted
    for counted, total in _tallies(kernel, paired).items():
        body.known[counted] = printer.name((total, "seen"))
    if full and waits:
        scope = new_scope(count - 1, [store.value for store in full])
        printer.store(full, scope)
        body.lines += loop(scope, count % 2 == 0)
    printer.store([store for store in kernel.stores if store not in full], body)
    return count


def _must_wait(store: Store) -> bool:
    """Whether it needs a finished pass, or may overwrite an input."""
    return store.buffer.strided or any(x.op in ("reduce", "scan") for x in walk([store.value]))


def _blocks(kernel: Kernel, stop: str) -> str:
    return f"range({stop})" if kernel.split is None else f"range(split, {stop}, splits)"


def in_passes(count: int) -> str:
    return "in one pass" if count == 1 else f"in {count} passes"


def _looped_rows(kernel: Kernel, context: Context) -> Printed:
    skeleton = row_skeleton(kernel, context, False, [None, "inside"])
    printer, (row, col, *_) = skeleton.printer, skeleton.frame.groups
    is_split = kernel.split is not None
    skeleton.begin("cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple")
    if is_split:
        skeleton.begin("split = tl.program_id(0) % splits")
    owner = "row" if kernel.shares is None else "share"
    skeleton.begin(f"{owner} = tl.program_id(0).to(tl.int64){' // splits' * is_split}")
    opening = len(skeleton.body.lines)
    skeleton.begin("first = row * cols", "blocks = (cols - 1) // BLOCK + 1")
    at: Size = (row.variable * kernel.cols if kernel.outer else sympy.S.Zero) + col.variable
    skeleton.frame.shortcuts[at] = "at"

    # With no memory along the row, its lanes may stand in the order that Philox fills quickest.
    draws = bool(kernel.find("random"))
    places = (place for _, index in kernel.accesses() for place in index)
    reordered = draws and not any(axes_in(place) & set(kernel.inner) for place in places)

    def random(seed: str, place: Size) -> str | None:
        if skeleton.frame.shortcut(place) is None:
            return None
        wide = f"{{{'random_legs' if reordered else 'random_block'}}}({seed}, start, BLOCK)"
        return printer.linked(f"({{random_bits}}({seed}, at) if ends else {wide})")

    def loop(scope: Scope, backwards: bool) -> list[str]:
        place = "first, cols, block, BLOCK, PEEL, ends"
        lines = ["block = blocks - 1 - block"] * backwards
        lines.append(f"at, inside = {{row_block}}({place})")
        if reordered or any("inside, length)" in line for line in scope.lines):
            lines.append(f"length = {{block_length}}({place})")
        lines += ["start = {block_start}(first, block, BLOCK, PEEL)"] * draws
        lines += ["if not ends:", "    at, inside = {leg_order}(start, length, BLOCK)"] * reordered
        lines = [printer.linked(line) for line in lines]
        lines += ["col = at - first", *scope.lines]
        inner = [f"for block in {_blocks(kernel, '1 if ends else blocks')}:", *indented(lines)]
        return ["for ends in tl.static_range(1 + PEEL):", *indented(inner)]

    printer.random = random
    passes = in_passes(emit_loops(skeleton, all_pairs(kernel), loop, accumulator=None))
    kind = "split_rows" if is_split else "long_rows"
    summary = (
        "Programs take turns at each row's blocks." if is_split else f"One program a row, {passes}."
    )
    if kernel.shares is not None:
        kind, summary = "long_sweep", f"Programs take turns at the rows, each {passes}."
        each = ["row = tl.cast(turn, tl.int64)", *skeleton.body.lines[opening:]]
        each.append("tl.debug_barrier()  # other threads may read these sums for the next row")
        skeleton.body.lines[opening:] = ["for turn in range(share, rows, shares):", *indented(each)]
    return skeleton.finish(kind, f"plan_{kind}", summary, "BLOCK", "ALIGN", "PEEL")


def _looped_columns(kernel: Kernel, context: Context) -> Printed:
    skeleton = row_skeleton(kernel, context, True, ["(row < rows)", "in_cols"])
    skeleton.printer.whole_mask = "inside"
    is_split = kernel.split is not None
    tile = "tl.program_id(0)"
    if is_split:
        skeleton.begin("across = (rows - 1) // ROWS + 1", f"split = {tile}.to(tl.int64) // across")
        tile = f"({tile} % across)"
    skeleton.begin(
        f"row = {tile}.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]",
        "blocks = (cols - 1) // BLOCK + 1",
    )

    def loop(scope: Scope, backwards: bool) -> list[str]:
        # Moments count on the ragged block coming last.
        is_free = not any(line.startswith("length = ") for line in scope.lines)
        block = "blocks - 1 - block" if backwards and is_free else "block"
        lines = [
            f"col = tl.cast({block}, tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]",
            "in_cols = col < cols",
            "inside = (row < rows) & in_cols",
        ]
        return [f"for block in {_blocks(kernel, 'blocks')}:", *indented(lines + scope.lines)]

    passes = in_passes(emit_loops(skeleton, all_pairs(kernel), loop, accumulator="[BLOCK, ROWS]"))
    kind = "split_columns" if is_split else "long_columns"
    summary = f"Reduces ROWS columns, {passes}. {DOWN_COLUMNS}"
    return skeleton.finish(kind, f"plan_{kind}", summary, "ROWS", "BLOCK")
