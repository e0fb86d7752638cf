"""Choose the trials: where to start, and how to vary sizes, layouts and values from there."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tritonize.problem.gradients import sources
from tritonize.verify.recipes import FLOATS, LAYOUTS
from tritonize.verify.sizes import SMALLEST_LONE_SCALAR
from tritonize.verify.space import Space
from tritonize.verify.trial import GIVEN, MANY_DRAWS, SOME_DRAWS, Sizes, Trial

LONG_ELEMENTS = 300_000
"""The most elements in a trial with one long axis."""
_MEDIUM_ELEMENTS = 20_011
_SMALL_ELEMENTS = 4096

# Launchers switch strategy by length, so these lie on both sides of the usual thresholds, with
# lengths that divide by 16 and lengths that do not.
_LENGTHS = (1, 0, 257, 4099, 40_009)
_INNERMOST_LENGTHS = (2, 1024, 16_384, 70_000)
_ON_LONG_ROWS = ("uniform", "spike", "masked", "nan", "offset")
_PRIMES = (2, 3, 5, 7, 11, 13, 19, 23, 37, 67, 131, 157, 263, 521, 1031, 4099, 20_011)

_SEEDS = 10
_MOST_SCALARS = 4
"""On a GPU each may cost a compilation."""


def starts(space: Space) -> list[Sizes]:
    """Odd sizes first; then ever closer to the example, for a candidate that refuses those."""
    if not space.symbols:
        return [()]
    odd, tiny = _odd(space), _smallest(space, 3)
    rounded = [
        tuple(min(s.example, max(n, _power(s.least))) for s in space.symbols) for n in (64, 256)
    ]
    axes = range(len(odd))
    choices = (c for count in axes for c in itertools.combinations(axes, count + 1))
    pinned = [
        tuple(space.example[axis] if axis in chosen else others[axis] for axis in axes)
        for chosen in itertools.islice(choices, 32)
        for others in (tiny, rounded[0])
    ]
    return list(dict.fromkeys([odd, tiny, *rounded, *pinned, space.example]))


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _smallest(space: Space, size: int) -> Sizes:
    return tuple(max(symbol.least, size) for symbol in space.symbols)


def _odd(space: Space) -> Sizes:
    """Distinct primes, so that a mix-up of two sizes shows, with the longest innermost."""
    inner = iter((67, 37, 23, 19) if len(space.symbols) > 1 else (1031, 67))
    outer = iter((7, 5, 11) if len(space.symbols) > 1 else (67,))
    wishes = [
        next(inner if s.innermost or s.slots[0][0].in_constructor else outer, 3)
        for s in space.symbols
    ]
    floors = [symbol.least + (symbol.least > 2) for symbol in space.symbols]
    sizes = [max(wish, floor) for wish, floor in zip(wishes, floors, strict=True)]
    while space.elements(tuple(sizes)) > _SMALL_ELEMENTS:
        lower = [
            (size, axis, max(smaller))
            for axis, size in enumerate(sizes)
            if (
                smaller := [
                    p for p in _PRIMES if max(floors[axis], 3) <= p < size and p not in sizes
                ]
            )
        ]
        if not lower:
            break
        _, axis, sizes[axis] = max(lower)
    # With many axes, or a result far larger than the input, the primes run out.
    for axis in sorted(range(len(sizes)), key=sizes.__getitem__):
        if space.elements(tuple(sizes)) > 4 * _MEDIUM_ELEMENTS:
            unused = (n for n in range(max(floors[axis], 3), sizes[axis]) if n not in sizes)
            sizes[axis] = next(unused, sizes[axis])
    return tuple(sizes)


def _medium(space: Space, start: Sizes, free: list[int]) -> Sizes:
    """All sizes grown together until a kernel needs several blocks along each."""
    sizes, limit = list(start), max(_MEDIUM_ELEMENTS, 2 * space.elements(start))
    growing = list(free)
    while growing:
        axis = min(growing, key=lambda axis: sizes[axis] / (1 + space.symbols[axis].innermost))
        before = sizes[axis]
        sizes[axis] = next((p for p in _PRIMES if p > before and p not in sizes), before)
        if sizes[axis] == before or space.elements(tuple(sizes)) > 1.05 * limit:
            sizes[axis] = before
            growing.remove(axis)
    return tuple(sizes)


def trials(space: Space, first: Trial, random: bool, exact: bool) -> list[Trial]:
    """All trials but the first, the most telling ones early."""
    base = replace(first, config=0)
    if first.values in GIVEN:
        found = [replace(base, seed=first.seed + n) for n in range(1, _SEEDS)]
        found += _repeats(base, random)
    else:
        start = first.sizes
        # What the candidate made us keep at the example's size, it will not take otherwise.
        held = start not in starts(space)[:2]
        free = [a for a, n in enumerate(start) if not (exact or (held and n == space.example[a]))]
        medium = base if held or exact else replace(base, sizes=_medium(space, start, free))
        found = [
            *_repeats(medium, random),
            *_layouts(space, base, medium, exact),
            *([] if random else _values(space, base)),
            *([] if exact or held or random else _blocks(space, base)),
            *([] if exact else _lengths(space, base, free, held, random)),
        ]
        if space.problem.is_module and medium != base and not random:
            found.append(replace(medium, after=base.sizes))
        if any(type(leaf) is float for _, leaf in space.leaves):
            found.append(replace(base, other_scalars=True))
        for scalar in [] if random else space.neighbours()[:_MOST_SCALARS]:
            found.append(replace(base, other_scalars=True, scalar=scalar))
        for slot in space.settings:
            if slot.example >= SMALLEST_LONE_SCALAR:  # It may have been written into the kernel.
                setting = slot.leaf, slot.example // 2
                found.append(replace(base, other_scalars=True, setting=setting))
    # An autotuned kernel meets each configuration in turn.
    unique = [trial for trial in dict.fromkeys(found) if trial != base]
    return [replace(trial, config=index) for index, trial in enumerate(unique)]


def _repeats(trial: Trial, random: bool) -> Iterator[Trial]:
    if random:
        yield replace(trial, draws=MANY_DRAWS)
        yield replace(trial, order="concurrent")
        return
    yield replace(trial, order="concurrent")
    yield replace(trial, order="reversed")
    yield replace(trial, later=True)


def _values(space: Space, base: Trial) -> Iterator[Trial]:
    if space.forms:
        yield from (replace(base, values=values) for values in (*FLOATS, *space.special))
    floats = [at for at, form in enumerate(space.forms.values()) if form.dtype.is_floating_point]
    # In all tensors at once, these leave few finite results in which a fault could show.
    for place in floats[:3] if len(floats) > 1 else ():
        yield from (replace(base, values=values, only=place) for values in ("masked", "nan first"))


def _layouts(space: Space, base: Trial, medium: Trial, exact: bool) -> Iterator[Trial]:
    dense = [form for form in space.forms.values() if form.shape and not form.csr]
    rank = max((len(form.shape) for form in dense), default=0)
    needs = {"transposed": 2, "channels-last": 3, "expanded along the last axis": 2}
    for layout in LAYOUTS:
        as_example = all(form.order == tuple(sorted(form.order)) for form in dense)
        if rank < needs.get(layout, 1) or (layout == "contiguous" and as_example):
            continue
        trial = medium if layout == "transposed" else base
        if layout == "misaligned" and not exact and base != medium:
            # Only with sizes that divide by 16 is the address all that spoils wide loads.
            pairs = zip(space.symbols, base.sizes, strict=True)
            yield replace(
                base, layout=layout, sizes=tuple(_power(n) if s.innermost else n for s, n in pairs)
            )
        else:
            yield replace(trial, layout=layout)
    if len(dense) > 1:  # A kernel may use one tensor's strides for another.
        for place, form in itertools.islice(enumerate(space.forms.values()), 4):
            if form in dense:
                layout = "transposed" if len(form.shape) > 1 else "stepped"
                yield replace(base, layout=layout, only=place)


def _blocks(space: Space, base: Trial) -> Iterator[Trial]:
    """Round sizes all together, as fast paths want; and two sizes of several blocks at once."""
    axes = sorted(range(len(base.sizes)), key=lambda axis: not space.symbols[axis].innermost)
    if len(axes) < 2:
        return
    for inner, outer in ((128, 128), (128, 16), (32, 16), (16, 4)):
        sizes = tuple(max(_power(s.least), inner if s.innermost else outer) for s in space.symbols)
        if space.elements(sizes) <= LONG_ELEMENTS:
            yield replace(base, sizes=sizes)
            break
    for long, wide in itertools.permutations(axes[:3], 2):
        lengths = {long: 1031, wide: 131}
        sizes = tuple(max(n, lengths.get(a, 0)) for a, n in enumerate(_smallest(space, 2)))
        if space.elements(sizes) <= LONG_ELEMENTS // 2:
            yield replace(base, sizes=sizes)


def _lengths(
    space: Space, base: Trial, free: list[int], held: bool, random: bool
) -> Iterator[Trial]:
    """One size at a time through its lengths, with the others small."""
    limit = max(LONG_ELEMENTS // (4 if random else 1), 2 * space.elements(base.sizes))
    if free:
        ones = tuple(1 if a in free else n for a, n in enumerate(base.sizes))
        # In a random result, one element too many or too few shows only where there are few.
        yield replace(base, sizes=ones, draws=SOME_DRAWS if random else 1)
    spread = itertools.cycle((base.values, "negative" if base.values == "normal" else base.values))
    for axis, symbol in sorted(enumerate(space.symbols), key=lambda pair: not pair[1].innermost):
        lengths = {
            *_LENGTHS,
            *(_INNERMOST_LENGTHS * symbol.innermost),
            symbol.least,
            symbol.example,
        }
        fitting = []
        for length in sorted(lengths):
            for few in (16,) if held else (3, 2, 1):
                others = [max(few, s.least) for s in space.symbols]
                sizes = tuple(
                    length if a == axis else min(n, others[a]) if a in free else n
                    for a, n in enumerate(base.sizes)
                )
                if space.elements(sizes) <= limit:
                    fitting.append(sizes)
                    break
        yield from (
            replace(base, sizes=sizes, values=next(spread) if sizes[axis] > 2 else base.values)
            for sizes in fitting
        )
        if space.forms and not random:
            odd = [sizes for sizes in fitting if sizes[axis] in (4099, 40_009)]
            for sizes, values in zip(
                reversed(odd), (_ON_LONG_ROWS, _ON_LONG_ROWS[1:3]), strict=False
            ):
                yield from (replace(base, sizes=sizes, values=name) for name in values)
            if odd and symbol.innermost:
                yield replace(base, sizes=odd[-1], layout="stepped")


def gradient_trials(space: Space, first: Trial, exact: bool) -> list[Trial]:
    """For a candidate that has a backward pass: a share of the ordinary trials again."""
    values = [first.values, "negative", "large", "sparse"]
    layouts, most = ["example", "transposed", "stepped"], _MEDIUM_ELEMENTS * 2
    if space.problem.settings.backward:  # Its backward kernels switch strategy by length too.
        values, most = [*values, "ignored"], LONG_ELEMENTS
        layouts += ["channels-last", "sliced", "expanded", "misaligned"]
    kept = [
        trial
        for trial in trials(space, first, random=False, exact=exact)
        if trial.values in values
        and trial.layout in layouts
        and not (trial.later or trial.after)
        and space.elements(trial.sizes) <= max(most, space.elements(first.sizes))
    ]
    count = sum(form.dtype.is_floating_point for form in space.forms.values())
    count += 2 * space.problem.is_module
    if space.problem.settings.backward:
        count = len(sources(space.problem.reference("meta"), space.problem.example))
    if count > 1:
        kept += [replace(first, config=0, frozen=place) for place in range(min(count, 3))]
    return [replace(trial, gradients=True) for trial in kept]


def near_example(space: Space) -> Sizes:
    """The example's sizes, made odd: as many programs as the real thing, and partial blocks."""
    return tuple(n - 1 - n % 2 if n > 64 else n for n in space.example)


def past_32_bits(space: Space, exact: bool) -> list[Sizes]:
    """The example if it is that large; else each size in turn, grown until the example is."""
    elements = space.elements(space.example)
    if elements > 2**31:
        return [space.example]
    factor = (2**31 + 2**24) / max(elements, 1)
    grown = [
        tuple(int(n * factor) + 1 if a == axis else n for a, n in enumerate(space.example))
        for axis in range(0 if exact else min(len(space.symbols), 4))
    ]
    return [
        sizes for sizes in grown if 2**31 < space.elements(sizes) < 2**33 and space.measure(sizes)
    ]
