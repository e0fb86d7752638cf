"""Times against what explains them: the size of the input, and the ceilings of the device."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes

from tritonize.records.roofline import Ceilings
from tritonize.records.store import moment
from tritonize.report.contests import Contest, time_of
from tritonize.report.drawing import INK, WIDTH, Look, axes_in, canvas, log_axis, svg_of
from tritonize.report.wording import byte_size, settings_of, shortened

_HEIGHT = 3.3
_MARGINS = (0.7, 0.5, 0.2, 0.12)
_CROWD = 60
"""With more points than this, a line has no markers, and marks are smaller."""
_RASTER = 1500
"""With more marks than this, they become one image: each would be an element of the page."""


@dataclass(frozen=True)
class Mark:
    """One trusted record, placed against the ceilings."""

    problem: str
    contender: str
    x: float
    y: float


def sweeps_of(contests: Sequence[Contest]) -> dict[str, list[Contest]]:
    """The cases that differ in size alone, smallest first, under a title."""
    families: dict[tuple[str, str], list[Contest]] = defaultdict(list)
    for contest in contests:
        case = contest.case
        if _plottable(case.elements):
            dtypes = [found[1] for text in case.inputs if (found := re.match(r"(\w+)\[", text))]
            families[case.problem, " ".join([*dtypes, *settings_of(case)])].append(contest)
    return {
        f"{problem} ({kind})" if kind else problem: sorted(own, key=lambda c: c.case.elements)
        for (problem, kind), own in families.items()
        if len({c.case.elements for c in own if _is_timed(c)}) > 1
    }


def _is_timed(contest: Contest) -> bool:
    return any(time_of(entry.record) for entry in contest.entries.values())


def sizes_svg(sweep: Sequence[Contest], looks: Mapping[str, Look], name: str) -> str:
    """A size without a trusted time is a break in the line."""
    sizes = [float(contest.case.elements) for contest in sweep]
    crowded = len(sizes) > _CROWD
    drawn: list[float] = []
    with canvas(WIDTH, _HEIGHT) as figure:
        axes = axes_in(figure, *_MARGINS)
        for contender, look in looks.items():
            records = [e.record if (e := c.entries.get(contender)) else None for c in sweep]
            device = [time_of(record) for record in records]
            low, median, high = (
                [getattr(time, part) if time else math.nan for time in device]
                for part in ("low", "median", "high")
            )
            wall = [t.median if (t := time_of(r, "wall")) else math.nan for r in records]
            drawn += [*low, *high, *wall]
            shared = {"color": look.colour, "rasterized": crowded}
            axes.plot(sizes, wall, ":", linewidth=1.1, **shared)
            axes.vlines(sizes, low, high, linewidth=1, **shared)
            axes.plot(sizes, median, marker=look.marker, ms=1.5 if crowded else 5.5, **shared)
        log_axis(axes.xaxis, *_span(sizes, 1.3), "elements")
        log_axis(axes.yaxis, *_span(drawn, 1.3), "microseconds a call")
        return svg_of(figure, name)


def ceilings_of(contests: Sequence[Contest]) -> Ceilings | None:
    """Those of the newest record that has any."""
    records = [e.record for c in contests for e in c.entries.values() if e.record.roofline]
    roofline = max(records, key=moment).roofline if records else None
    if roofline is None:
        return None
    found = roofline.ceilings
    usable = {
        "memory": [level for level in found.memory if _plottable(level.gb_per_s)],
        "flops_per_s": {unit: rate for unit, rate in found.flops_per_s.items() if _plottable(rate)},
        "scaling": [
            s for s in found.scaling if all(map(_plottable, (s.threads, s.gb_per_s, s.flops_per_s)))
        ],
    }
    return found.model_copy(update=usable) if usable["memory"] else None


def marks_of(
    contests: Sequence[Contest], contenders: Iterable[str]
) -> tuple[list[Mark], list[Mark]]:
    """FLOP/s over FLOPs a byte, and bytes a second over bytes. A log scale has no place for 0."""
    arithmetic, traffic = [], []
    wanted = set(contenders)
    for contest in contests:
        for name, entry in contest.entries.items():
            time, roofline = time_of(entry.record), entry.record.roofline
            if time is None or roofline is None or name not in wanted:
                continue
            seconds, problem = time.median / 1e6, contest.case.problem
            moved, flops = roofline.costs.compulsory_bytes, sum(roofline.costs.flops.values())
            if _plottable(moved):
                traffic.append(Mark(problem, name, moved, moved / seconds))
                if _plottable(flops):
                    arithmetic.append(Mark(problem, name, flops / moved, flops / seconds))
    return arithmetic, traffic


def units_of(contests: Sequence[Contest]) -> set[str]:
    rooflines = (e.record.roofline for c in contests for e in c.entries.values())
    return {unit for r in rooflines if r for unit, count in r.costs.flops.items() if count}


def roofline_svg(
    marks: Sequence[Mark],
    ceilings: Ceilings,
    units: set[str],
    looks: Mapping[str, Look],
    numbers: Mapping[str, int],
    name: str,
) -> str:
    """Only the roofs of the `units` that these problems use, lest the labels pile up."""
    peaks = {u: rate for u, rate in ceilings.flops_per_s.items() if u in units}
    rates = [level.gb_per_s * 1e9 for level in ceilings.memory]
    ridges = [peak / rate for peak in peaks.values() for rate in rates]
    left, right = _span([*(mark.x for mark in marks), *ridges], 4)
    bottom, top = _span([*(mark.y for mark in marks), *peaks.values(), left * min(rates)], 2.5)
    highest = max(peaks.values(), default=top)
    with canvas(WIDTH, _HEIGHT + 0.4) as figure:
        axes = axes_in(figure, *_MARGINS)
        log_axis(axes.xaxis, left, right, "FLOPs a compulsory byte")
        log_axis(axes.yaxis, bottom, top, "FLOP/s")
        for index, (level, rate) in enumerate(zip(ceilings.memory, rates, strict=True)):
            ends = [left, highest / rate]
            _roof(axes, ends, [x * rate for x in ends], level is ceilings.memory[-1])
            # Levels lie close together, so each is named at another height.
            x = ends[1] * (left / ends[1]) ** (0.25 + 0.7 * (index + 1) / (len(rates) + 1))
            axes.text(
                x,
                x * rate * 1.12,
                shortened(level.name, 12),
                size=8.5,
                ha="center",
                rotation=math.degrees(math.atan(rate)),
                rotation_mode="anchor",
                transform_rotates_text=True,
            )
        for peak in peaks.values():
            _roof(axes, [peak / max(rates), right], [peak, peak], True)
        _name_levels(axes, right, peaks)
        _draw_marks(axes, marks, looks, numbers)
        return svg_of(figure, name)


def traffic_svg(
    marks: Sequence[Mark],
    ceilings: Ceilings,
    looks: Mapping[str, Look],
    numbers: Mapping[str, int],
    name: str,
) -> str:
    """The roofline of code that only moves bytes: launch latency on the left, then bandwidth."""
    rates = {level.name: level.gb_per_s * 1e9 for level in ceilings.memory}
    left, right = _span([mark.x for mark in marks], 5)
    bottom, top = _span([*(mark.y for mark in marks), *rates.values()], 2.5)
    with canvas(WIDTH, _HEIGHT + 0.4) as figure:
        axes = axes_in(figure, *_MARGINS)
        log_axis(axes.xaxis, left, right, "compulsory bytes")
        log_axis(axes.yaxis, bottom, top, "bytes a second")
        launch = ceilings.launch_us / 1e6 if _plottable(ceilings.launch_us) else 0
        for index, rate in enumerate(rates.values(), 1):
            _roof(
                axes,
                [max(left, rate * launch), max(right, rate * launch)],
                [rate, rate],
                index == len(rates),
            )
        if launch:
            ends = [bottom, max(rates.values())]
            _roof(axes, [rate * launch for rate in ends], ends, True)
        _name_levels(axes, left, rates)
        _draw_marks(axes, marks, looks, numbers)
        return svg_of(figure, name)


def _roof(axes: Axes, xs: Sequence[float], ys: Sequence[float], solid: bool) -> None:
    axes.plot(xs, ys, "-" if solid else "--", color=INK, linewidth=1.2 if solid else 0.8)


def _name_levels(axes: Axes, x: float, levels: Mapping[str, float]) -> None:
    """Levels too close for a label each share one."""
    bottom, top = axes.get_ylim()
    groups: list[tuple[float, list[str]]] = []
    for name, level in sorted(levels.items(), key=lambda item: -item[1]):
        if not groups or groups[-1][0] / level > (top / bottom) ** 0.05:
            groups.append((level, []))
        groups[-1][1].append(shortened(name, 16))
    on_left = x == axes.get_xlim()[0]
    for level, names in groups:
        axes.annotate(
            ", ".join(names),
            (x, level),
            xytext=(4 if on_left else -2, 3),
            textcoords="offset points",
            ha="left" if on_left else "right",
            size=8.5,
        )


def _draw_marks(
    axes: Axes, marks: Sequence[Mark], looks: Mapping[str, Look], numbers: Mapping[str, int]
) -> None:
    crowded = len(marks) > 3 * _CROWD
    for contender, look in looks.items():
        own = [mark for mark in marks if mark.contender == contender]
        axes.plot(
            [mark.x for mark in own],
            [mark.y for mark in own],
            look.marker,
            color=look.colour,
            markersize=2.5 if crowded else 5.5,
            alpha=0.5 if crowded else 0.9,
            rasterized=len(marks) > _RASTER,
        )
    if crowded or not numbers:
        return
    # The contenders of a case share its x. A thread joins them, and the number goes below it.
    columns: dict[tuple[str, float], list[float]] = defaultdict(list)
    for mark in marks:
        columns[mark.problem, mark.x].append(mark.y)
    taken: list[tuple[float, float]] = []
    for (problem, x), ys in columns.items():
        axes.plot([x, x], [min(ys), max(ys)], color=INK, linewidth=0.5, alpha=0.6, zorder=1)
        across, up = axes.transData.transform((x, min(ys))) * 72 / axes.figure.dpi
        drop = 12
        while any(abs(across - a) < 10 and abs(up - drop - u) < 9 for a, u in taken):
            drop += 3
        taken.append((across, up - drop))
        axes.annotate(
            str(numbers[problem]),
            (x, min(ys)),
            xytext=(0, -drop),
            textcoords="offset points",
            ha="center",
            size=8,
        )


def levels_svg(ceilings: Ceilings, name: str) -> str:
    labels = [
        shortened(level.name, 12) + (f"\n{byte_size(level.bytes)}" if level.bytes else "")
        for level in ceilings.memory
    ]
    rates = [level.gb_per_s for level in ceilings.memory]
    with canvas(WIDTH, _HEIGHT - 0.5) as figure:
        axes = axes_in(figure, *_MARGINS)
        bars = axes.bar(range(len(rates)), rates, 0.6, color="#2f81f7", tick_label=labels)
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=2, size=9)
        axes.set(ylabel="GB/s", ylim=(0, 1.12 * max(rates)))
        axes.yaxis.grid(True)
        return svg_of(figure, name)


def threads_svg(ceilings: Ceilings, name: str) -> str:
    steps = sorted(ceilings.scaling, key=lambda step: step.threads)
    threads = [step.threads for step in steps]
    lines = {
        "arithmetic": ([s.flops_per_s / steps[0].flops_per_s for s in steps], "#a371f7", "o"),
        "memory bandwidth": ([s.gb_per_s / steps[0].gb_per_s for s in steps], "#16a085", "s"),
    }
    with canvas(WIDTH, _HEIGHT - 0.5) as figure:
        axes = axes_in(figure, *_MARGINS)
        ideal = [count / threads[0] for count in threads]
        axes.plot(threads, ideal, "--", color=INK, linewidth=0.8, label="in proportion")
        for label, (gains, colour, marker) in lines.items():
            axes.plot(threads, gains, marker=marker, color=colour, label=label)
        axes.set(xlabel="threads", ylabel=f"times the rate on {threads[0]}", ylim=(0, None))
        axes.locator_params("x", integer=True)
        axes.grid(True)
        axes.legend(frameon=False, fontsize=9, loc="upper left")
        return svg_of(figure, name)


def _plottable(value: float) -> bool:
    return 1e-9 < value < 1e30


def _span(values: Iterable[float], margin: float) -> tuple[float, float]:
    known = [value for value in values if not math.isnan(value)] or [1.0]
    return min(known) / margin, max(known) * margin
