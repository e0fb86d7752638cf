"""What Triton does slowly unless it is told: dividing indices, and laying a warp over a tile."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import sympy

from tritonize.compiler.addresses import dense_offset, unit_axis
from tritonize.compiler.arrays import Index
from tritonize.compiler.emit.frame import Frame, Group
from tritonize.compiler.emit.skeleton import Context, Skeleton
from tritonize.compiler.emit.statements import Printer, Scope
from tritonize.compiler.expr import Buffer, Expr, axes_of, lookups_in
from tritonize.compiler.plan import Kernel, Store
from tritonize.compiler.traffic import bulk_accesses, steps_of
from tritonize.graph.sizes import Axis, Size, axes_in, new_axis, product, same, unflatten


class LaneSkeleton(Skeleton):
    """`tile` has the groups along axes 0 and 1, where blocks have two dimensions."""

    def __init__(
        self,
        kernel: Kernel,
        context: Context,
        groups: Sequence[Group],
        extents: dict[str, Size],
        tile: Sequence[Group] = (),
        own: str = "",
    ) -> None:
        super().__init__(kernel, context, groups, extents, own)
        self.frame = _NarrowFrame(self.frame, context)
        is_tile = all(group.mask and group.members for group in tile)
        self.printer = _TilePrinter(kernel, self.frame, context, tile if is_tile else ())


class _NarrowFrame(Frame):
    """Divides as seldom as it can, and a block of indices in 32 bits where their range allows."""

    def __init__(self, frame: Frame, context: Context) -> None:
        super().__init__(frame.groups, frame.parameters)
        self._link = context.link
        self._joint: dict[tuple[Axis, ...], Axis] = {}
        """One variable for neighbouring members of a group."""

    def member(self, axis: Axis, member: Callable[[Axis], str]) -> tuple[Group, str, str]:
        run = next((run for run, joint in self._joint.items() if joint is axis), (axis,))
        (group,) = self.touched(run)
        start, stop = group.members.index(run[0]), group.members.index(run[-1]) + 1
        sizes = [each.size for each in group.members]
        place = unflatten(group.variable, [*sizes[:start], axis.size, *sizes[stop:]])[start]
        name = group.name_of(start, stop)
        source = self._unflattened(place, member, group, name)
        if group.mask and axes_in(place):
            count = self.parameters.size(group.variable.size)
            narrow = f"{self._link('narrow')}({group.name}, {count})"
            source = "({}).to(tl.int64)".format(re.sub(rf"\b{group.name}\b", narrow, source))
        return group, name, source

    def _joined(self, size: Size) -> Size:
        """`size`, grouped, with one variable for members that it steps through as one."""
        size = self.grouped(size)
        for group in self.touched(axes_in(size)):
            for run in _linear_runs(sympy.expand(size), group.members):
                if run not in self._joint:
                    self._joint[run] = new_axis(product(axis.size for axis in run))
                size = size.xreplace(dict.fromkeys(run[:-1], 0) | {run[-1]: self._joint[run]})
        return size

    def index(self, size: Size, member: Callable[[Axis], str], wish: str = "size") -> str:
        return self.shortcut(size) or self._text(self._joined(size), member, wish)

    def offset(self, buffer: Buffer, index: Index, member: Callable[[Axis], str]) -> str:
        """A dense tensor may need fewer divisions than a strided one, although it needs some."""
        general, dense = super().offset(buffer, index, member), dense_offset(buffer, index)
        if not buffer.strided or dense is None or not self.needs_members(dense):
            return general
        if self._divisions([dense]) >= self._divisions(index):
            return general
        self.parameters.contiguous[buffer] = None
        return f"{self.index(dense, member, f'{buffer.name}_stride')} if CONTIGUOUS else {general}"

    def _divisions(self, places: Iterable[Size]) -> int:
        axes = {axis for place in places for axis in axes_in(self._joined(place))}
        return len(axes - {group.variable for group in self.groups})


def _linear_runs(size: Size, members: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """The runs of two or more members on whose flat position alone an expanded `size` depends."""
    hidden = {axis for call in size.atoms(sympy.Function) for axis in axes_in(call)}
    powers = size.atoms(sympy.Pow)
    slopes = {axis: size.coeff(axis) for axis in members if axis not in hidden}
    linear = {
        axis
        for axis, slope in slopes.items()
        if slope != 0 and not axes_in(slope) and not any(p.base == axis for p in powers)
    }
    runs = [tuple(members[:1])]
    for before, axis in itertools.pairwise(members):
        if {before, axis} <= linear and same(slopes[before], slopes[axis] * axis.size):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return [run for run in runs if len(run) > 1]


class _TilePrinter(Printer):
    def __init__(
        self, kernel: Kernel, frame: Frame, context: Context, tile: Sequence[Group]
    ) -> None:
        super().__init__(kernel, frame, context.link)
        self._graph = context.graph
        self._tile = tile

    def _unproven_axis(self, buffer: Buffer, index: Index) -> int | None:
        """The tile's axis that runs along memory, if Triton cannot see that it does."""
        unit = unit_axis(buffer, index)
        sides = [k for k, group in enumerate(self._tile) if unit in group.members]
        if not sides or lookups_in(index):
            return None
        members, steps = self._tile[sides[0]].members, steps_of(buffer, index, self._graph)
        if unit is not members[-1] or not any(place.coeff(unit) == 1 for place in index):
            return sides[0]
        length = 1
        for axis in reversed(members):
            if steps.get(axis) != length:
                # Triton knows a remainder to be contiguous only by a multiple of 16.
                return sides[0] if length % 16 else None
            length *= self._graph.example(axis.size)
        return None

    def _along(self, text: str, verb: str, buffer: Buffer, index: Index) -> str:
        bulk, axes = bulk_accesses(self.kernel), axes_of(index)
        if not self._tile or not all(axes & {*group.members} for group in self._tile):
            return text
        # What is broadcast follows the rest, so that no value has to change threads.
        leader = bulk[0] if bulk and (buffer, index) not in bulk else (buffer, index)
        if (axis := self._unproven_axis(*leader)) is None:
            return text
        text = re.sub(r", eviction_policy=.\w+.", "", text)
        return text.replace(f"tl.{verb}(", f"{self.link(f'{verb}_along')}({axis}, ", 1)

    def _load(self, expr: Expr, scope: Scope, other: str = "") -> str:
        return self._along(super()._load(expr, scope, other), "load", *expr.detail)

    def store(self, stores: Sequence[Store], scope: Scope) -> None:
        start = len(scope.lines)
        super().store(stores, scope)
        places = [k for k, line in enumerate(scope.lines) if line.startswith("tl.store(")]
        for k, store in zip((k for k in places if k >= start), stores, strict=True):
            scope.lines[k] = self._along(scope.lines[k], "store", store.buffer, store.index)
