"""Shape the computation of an array into one kernel, and merge kernels that share their axes."""

import dataclasses
import itertools
from collections.abc import Container, Sequence

from tritonize.compiler.arrays import Array, NotInlinedError, Reader
from tritonize.compiler.expr import Buffer, Expr, Lookup, cast, sizes_of, walk, working
from tritonize.compiler.plan import Kernel, Store
from tritonize.graph.sizes import (
    Axis,
    Div,
    Mod,
    Size,
    axes_in,
    flatten,
    new_axis,
    product,
    quotient,
    same,
    unflatten,
)


def kernel_for(array: Array, buffer: Buffer, read: Reader) -> Kernel:
    """The kernel that fills `buffer`. Raises NotInlinedError for reductions that do not fit it."""
    index = tuple(itertools.starmap(new_axis, itertools.zip_longest(array.shape, array.roles)))
    axes = tuple(index[dim] for dim in buffer.order or () if index[dim] != 0)
    store = Store(buffer, index, read.compute(array, index), array.origin)
    kernel = Kernel(axes, (), (store,), read.labels)
    while split := _split_an_axis(kernel):
        kernel = split
    if kernel.find("reduce"):
        return _in_rows(kernel, array)
    if scans := kernel.find("scan"):
        inner = (scans[-1].detail[1],)
        outer = tuple(axis for axis in kernel.outer if axis not in inner)
        _require_scans_fit(kernel, array, outer, inner, {})
        return dataclasses.replace(kernel, outer=outer, inner=inner)
    return kernel


def _require_scans_fit(
    kernel: Kernel,
    target: Array,
    outer: tuple[Axis, ...],
    inner: tuple[Axis, ...],
    renamed: dict[Axis, Size],
) -> None:
    """Every scan must run along the one inner axis, the same way, and once for each row."""
    scans = kernel.find("scan")
    misfits = []
    for scan in scans:
        (_, axis, reverse), owner = scan.detail, kernel.labels[scan].owner
        is_repeated = owner is not target and not scan.axes >= set(outer)
        if (renamed.get(axis, axis),) != inner or reverse != scans[-1].detail[2] or is_repeated:
            misfits.append(scan)
    if misfits:
        # The target's own scan cannot give way, so the reductions before it do.
        raise NotInlinedError(
            kernel.owners(misfits, target) or kernel.owners(kernel.find("reduce"), target)
        )


def _split_an_axis(kernel: Kernel) -> Kernel | None:
    """Where an axis is divided by a factor of its size, two axes need no division."""
    sizes = [size for e in walk(s.value for s in kernel.stores) for size in sizes_of(e)]
    scanned = {scan.detail[1] for scan in kernel.find("scan")}
    for division in (atom for size in sizes for atom in sorted(size.atoms(Div, Mod), key=str)):
        axis, divisor = division.args
        if isinstance(axis, Lookup) or axis in scanned:
            continue
        if isinstance(axis, Axis) and (count := quotient(axis.size, divisor)) is not None:
            break
    else:
        return None
    high, low = new_axis(count), new_axis(divisor)

    def spliced(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        parts = [part for old in axes for part in ((high, low) if old == axis else (old,))]
        return tuple(part for part in parts if part != 0)

    return kernel.rewritten({axis: high * divisor + low}, over=spliced, outer=spliced(kernel.outer))


def _in_rows(kernel: Kernel, target: Array) -> Kernel:
    """Make every reduction run over the same inner axes, once for each row."""
    reductions = kernel.find("reduce")

    def owners(exprs: Sequence[Expr]) -> list[Array]:
        return [owner for expr in exprs if (owner := kernel.labels[expr].owner)]

    if nested := [r for r in reductions if not r.axes <= set(kernel.outer)]:
        raise NotInlinedError(owners(nested))
    anchor = max(reversed(reductions), key=lambda r: (owners([r]) == [target], len(r.axes)))
    is_target = owners([anchor]) == [target]
    outer = tuple(axis for axis in kernel.outer if axis in anchor.axes or is_target)
    inner = tuple(axis for axis in kernel.outer if axis not in outer) or anchor.detail[1]

    renamed: dict[Axis, Size] = {}
    misfits = []
    for reduction in reductions:
        mapping = onto(reduction.detail[1], inner)
        if mapping is None or (reduction.axes != set(outer) and reduction is not anchor):
            misfits.append(reduction)
        renamed |= mapping or {}
    if misfits:
        raise NotInlinedError(owners(misfits))
    _require_scans_fit(kernel, target, outer, inner, renamed)
    return kernel.rewritten(renamed, over=lambda axes: inner, outer=outer, inner=inner)


def matched(
    axes: Sequence[Axis], others: Sequence[Axis], alike: Container[tuple[Size, Size]] = ()
) -> dict[Axis, Size] | None:
    """Pair each axis with another of the same size. Any such pairing covers every point once.

    Among equal sizes, the pairs in `alike` go first.
    """
    free, pairs = list(others), dict[Axis, Size]()
    for is_choosy in (True, False):
        for axis in (x for x in axes if x not in pairs):
            fitting = (x for x in free if not is_choosy or (axis, x) in alike)
            if partner := next((x for x in fitting if same(x.size, axis.size)), None):
                free.remove(partner)
                pairs[axis] = partner
    return None if free or len(pairs) < len(axes) else pairs


def _alike(guest: Kernel, host: Kernel) -> set[tuple[Size, Size]]:
    """The axes along which the two take the same step through a buffer."""
    return {
        (a, b)
        for buffer, index in guest.accesses()
        for other, places in host.accesses()
        if other is buffer
        for ours, theirs in zip(index, places, strict=True)
        for a, b in itertools.product(axes_in(ours), axes_in(theirs))
        if ours.coeff(a) == theirs.coeff(b) != 0
    }


def onto(axes: Sequence[Axis], others: Sequence[Axis]) -> dict[Axis, Size] | None:
    sizes, other_sizes = [axis.size for axis in axes], [axis.size for axis in others]
    if (pairs := matched(axes, others)) is not None or not same(
        product(sizes), product(other_sizes)
    ):
        return pairs
    return dict(zip(axes, unflatten(flatten(others, other_sizes), sizes), strict=True))


def merged(
    first: Kernel, second: Kernel, regroups: bool = False, are_small: bool = False
) -> Kernel | None:
    """One kernel that does the work of both, if they share memory traffic and their axes agree.

    With `regroups`, rows also agree where one kernel has them flattened. Kernels that `are_small`
    need share nothing, since a launch is most of what they cost.
    """
    if not are_small and not second.reads() & (first.reads() | first.writes()):
        return None
    if len({scan.detail[2] for kernel in (first, second) for scan in kernel.find("scan")}) > 1:
        return None  # a loop runs one way
    host, guest = (second, first) if second.inner and not first.inner else (first, second)
    alike = _alike(guest, host)
    if guest.inner:
        rows = matched(guest.outer, host.outer, alike)
        cols = matched(guest.inner, host.inner, alike)
        renamed = None if rows is None or cols is None else rows | cols
    else:
        renamed = matched(guest.outer, host.outer + host.inner, alike)
        renamed = matched(guest.outer, host.outer, alike) if renamed is None else renamed
    if renamed is None and regroups and not (first.find("scan") or second.find("scan")):
        renamed = _regrouped(guest, host)
    if renamed is None:
        return None
    moved = guest.rewritten(renamed, over=lambda axes: host.inner)
    first, second = (moved, host) if guest is first else (host, moved)
    if (joined := forwarding(first, second)) is None:
        return None
    labels = joined.labels | first.labels
    return dataclasses.replace(host, stores=first.stores + joined.stores, labels=labels)


def _regrouped(guest: Kernel, host: Kernel) -> dict[Axis, Size] | None:
    outer, inner = guest.outer, guest.inner
    if not inner and host.inner and (rows := onto(outer, host.outer)):
        return rows
    count = len(host.inner) or 1
    outer, inner = (outer, inner) if inner else (outer[:-count], outer[-count:])
    theirs = (host.outer, host.inner) if host.inner else (host.outer[:-1], host.outer[-1:])
    rows, cols = onto(outer, theirs[0]), matched(inner, theirs[1])
    return None if rows is None or cols is None else rows | cols


def forwarding(first: Kernel, second: Kernel) -> Kernel | None:
    """The second, taking what the first stores from registers, and so only at the same index."""
    stored = {store.buffer: store for store in first.stores}
    forwarded = {}
    for load in second.find("load"):
        buffer, index = load.detail
        if buffer in stored:
            if stored[buffer].index != index:
                return None
            forwarded[load] = cast(stored[buffer].value, buffer.dtype)
            forwarded[cast(load, working(buffer.dtype))] = stored[buffer].value
    return second.rewritten({}, forwarded)
