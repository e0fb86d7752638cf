"""Times against what explains them: the size of the input, and the ceilings of the device."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes

from tritonize.records.measurement import Case
from tritonize.records.roofline import Ceilings
from tritonize.records.store import moment
from tritonize.report.contests import Contest, time_of
from tritonize.report.drawing import INK, MARGINS, WIDTH, Look, axes_in, canvas, log_axis, svg_of
from tritonize.report.wording import (
    inputs_of,
    microseconds,
    settings_of,
    shortened,
)

_HEIGHT = 3.3
_CROWD = 60
"""With more points than this, a line has no markers, and marks are smaller."""
_RASTER = 1500
"""With more marks than this, they become one image: each would be an element of the page."""


@dataclass(frozen=True)
class Mark:
    """One trusted record, placed against the ceilings."""

    case: Case
    contender: str
    time_us: float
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


def sizes_svg(sweep: Sequence[Contest], looks: Mapping[str, Look], small: bool, name: str) -> str:
    """A size without a trusted time is a break in the line."""
    sizes = [float(contest.case.elements) for contest in sweep]
    crowded = len(sizes) > _CROWD
    drawn: list[float] = []
    with canvas(*((3.7, 2.7) if small else (WIDTH, _HEIGHT))) as figure:
        axes = axes_in(figure, *MARGINS)
        for contender, look in looks.items():
            records = [e.record if (e := c.entries.get(contender)) else None for c in sweep]
            device = [time_of(record) for record in records]
            low, median, high = (
                [getattr(time, part) if time else math.nan for time in device]
                for part in ("low", "median", "high")
            )
            wall = [t.median if (t := time_of(r, "wall")) else math.nan for r in records]
            drawn += [*low, *high, *wall]
            shared: dict[str, Any] = {"color": look.colour, "rasterized": crowded}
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
            seconds, subject = time.median / 1e6, (contest.case, name, time.median)
            moved, flops = roofline.costs.compulsory_bytes, sum(roofline.costs.flops.values())
            if _plottable(moved):
                traffic.append(Mark(*subject, moved, moved / seconds))
                if _plottable(flops):
                    arithmetic.append(Mark(*subject, flops / moved, flops / seconds))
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
    left, right = _span([*(mark.x for mark in marks), *ridges], 2.5)
    right *= (right / left) ** 0.2  # room for the names of the roofs
    bottom, top = _span([*(mark.y for mark in marks), *peaks.values(), left * min(rates)], 2.5)
    highest = max(peaks.values(), default=top)
    with canvas(WIDTH, _HEIGHT + 0.4) as figure:
        axes = axes_in(figure, *MARGINS)
        log_axis(axes.xaxis, left, right, "FLOPs a compulsory byte")
        log_axis(axes.yaxis, bottom, top, "FLOP/s")
        for index, rate in enumerate(rates, 1):
            _roof(axes, [left, highest / rate], [left * rate, highest], index == len(rates))
        (x0, y0), (x1, y1) = axes.transData.transform([(1, 1), (10, 10)])
        levels = {level.name: level.gb_per_s * 1e9 for level in ceilings.memory}
        for rate, label in _labels(axes, levels):
            x = highest / rate * (left * rate / highest) ** 0.55
            # The slowest is named below its roof, since a cache's may lie just above.
            axes.annotate(
                label,
                (x, x * rate),
                xytext=(0, -10 if rate == min(rates) else 3),
                textcoords="offset points",
                size=8.5,
                ha="center",
                rotation=math.degrees(math.atan2(y1 - y0, x1 - x0)),
                rotation_mode="anchor",
            )
        for peak in peaks.values():
            _roof(axes, [peak / max(rates), right], [peak, peak], True)
        _name_levels(axes, peaks)
        return svg_of(figure, name, _draw_marks(axes, marks, looks, numbers))


def traffic_svg(
    marks: Sequence[Mark],
    ceilings: Ceilings,
    looks: Mapping[str, Look],
    numbers: Mapping[str, int],
    name: str,
) -> str:
    """The roofline of code that only moves bytes: launch latency on the left, then bandwidth."""
    rates = {level.name: level.gb_per_s * 1e9 for level in ceilings.memory}
    left, right = _span([mark.x for mark in marks], 3)
    right *= (right / left) ** 0.13  # room for the names of the levels
    bottom, top = _span([*(mark.y for mark in marks), *rates.values()], 2.5)
    with canvas(WIDTH, _HEIGHT + 0.4) as figure:
        axes = axes_in(figure, *MARGINS)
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
        _name_levels(axes, rates)
        return svg_of(figure, name, _draw_marks(axes, marks, looks, numbers))


def _roof(axes: Axes, xs: Sequence[float], ys: Sequence[float], solid: bool) -> None:
    axes.plot(xs, ys, "-" if solid else "--", color=INK, linewidth=1.2 if solid else 0.8)


def _labels(axes: Axes, levels: Mapping[str, float]) -> list[tuple[float, str]]:
    """Levels too close for a label each share one."""
    bottom, top = axes.get_ylim()
    groups: list[tuple[float, list[str]]] = []
    for name, level in sorted(levels.items(), key=lambda item: -item[1]):
        if not groups or groups[-1][0] / level > (top / bottom) ** 0.05:
            groups.append((level, []))
        groups[-1][1].append(shortened(name, 16))
    return [(level, ", ".join(names)) for level, names in groups]


def _name_levels(axes: Axes, levels: Mapping[str, float]) -> None:
    for level, label in _labels(axes, levels):
        corner = axes.get_xlim()[1], level
        axes.annotate(label, corner, (-2, 3), textcoords="offset points", ha="right", size=8.5)


def _draw_marks(
    axes: Axes, marks: Sequence[Mark], looks: Mapping[str, Look], numbers: Mapping[str, int]
) -> dict[str, str]:
    """Returns the tip for each mark, by its id. A crowd has none."""
    if len(marks) > 3 * _CROWD:
        for contender, look in looks.items():
            own = [mark for mark in marks if mark.contender == contender]
            points = [mark.x for mark in own], [mark.y for mark in own]
            style: dict[str, Any] = {"color": look.colour, "markersize": 2.5, "alpha": 0.5}
            axes.plot(*points, look.marker, rasterized=len(marks) > _RASTER, **style)
        return {}
    tips = {}
    cases: dict[object, list[Mark]] = defaultdict(list)
    for index, mark in enumerate(marks):
        look, case = looks[mark.contender], mark.case
        axes.plot(mark.x, mark.y, look.marker, color=look.colour, ms=5.5, gid=f"mark-{index}")
        tips[f"mark-{index}"] = (
            f"{mark.contender} on {case.problem} {inputs_of(case)}: "
            f"{microseconds(mark.time_us)} \u00b5s"
        )
        cases[case.key].append(mark)
    for own in cases.values():
        axes.plot([m.x for m in own], [m.y for m in own], color=INK, lw=0.5, alpha=0.6, zorder=1)
    if numbers:
        _number(axes, list(cases.values()), numbers)
    return tips


def _number(axes: Axes, cases: Sequence[Sequence[Mark]], numbers: Mapping[str, int]) -> None:
    """Beside one of each case's marks, where there is room: a number further off would mislead."""

    def point(mark: Mark) -> tuple[float, float]:
        x, y = axes.transData.transform((mark.x, mark.y)) * 72 / axes.figure.dpi
        return x, y

    taken = [point(mark) for own in cases for mark in own]
    for own in cases:
        for mark, side in itertools.product(sorted(own, key=lambda m: m.y), (9, -9)):
            x, y = point(mark)
            if all(abs(x + side - a) > 8 or abs(y - b) > 7.5 for a, b in taken):
                taken.append((x + side, y))
                axes.annotate(
                    str(numbers[mark.case.problem]),
                    (mark.x, mark.y),
                    (side, 0),
                    textcoords="offset points",
                    ha="center",
                    va="center_baseline",
                    size=8,
                )
                break


def _plottable(value: float) -> bool:
    return 1e-9 < value < 1e30


def _span(values: Iterable[float], margin: float) -> tuple[float, float]:
    known = [value for value in values if not math.isnan(value)] or [1.0]
    return min(known) / margin, max(known) * margin
