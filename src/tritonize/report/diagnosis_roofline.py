"""Profiled kernels under the roofs that their profiler states."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from tritonize.records.figures import byte_size
from tritonize.report.diagnosis_pictures import Point
from tritonize.report.diagnosis_wording import brief_name
from tritonize.report.drawing import INK, MARGINS, WIDTH, axes_in, canvas, log_axis, svg_of
from tritonize.report.wording import flop_rate

_HEALTHY, _FAULTED = "#2f81f7", "#e5604d"
_SAME_ROOF = 1.25
"""Clocks differ from one launch to the next, and the peaks with them."""


def roofline_svg(points: Sequence[Point], name: str) -> str:
    """For the kernels of one profile."""
    rates = _distinct([point.bandwidth for point in points])
    peaks = _distinct([point.peak for point in points])
    xs = [point.intensity for point in points] + [peak / rate for peak in peaks for rate in rates]
    left, right = min(xs) / 3, max(xs) * 8
    ys = [*(point.rate for point in points), *peaks, *(left * rate for rate in rates)]
    bottom, top = min(ys) / 2, max(ys) * 3
    with canvas(WIDTH, 3.7) as figure:
        axes = axes_in(figure, *MARGINS)
        log_axis(axes.xaxis, left, right, "FLOPs a byte of DRAM traffic")
        log_axis(axes.yaxis, bottom, top, "FLOP/s")
        for rate in rates:
            end = max(peaks, default=top)
            axes.plot([left, end / rate], [left * rate, end], color=INK, linewidth=1.2)
        if rates:
            names = ", ".join(f"{byte_size(rate)}/s" for rate in rates)
            axes.text(0.03, 0.97, f"DRAM: {names}", transform=axes.transAxes, size=8.5, va="top")
        for peak in peaks:
            start = peak / rates[0] if rates else left
            axes.plot([start, right], [peak, peak], color=INK, linewidth=1.2)
            _label(axes, flop_rate(peak), (right, peak), (-2, 7), "right")
        return svg_of(figure, name, _marks(axes, points))


def _distinct(values: Sequence[float | None]) -> list[float]:
    kept: list[float] = []
    for value in sorted(filter(None, values), reverse=True):
        if not kept or kept[-1] / value > _SAME_ROOF:
            kept.append(value)
    return kept


def _marks(axes: Axes, points: Sequence[Point]) -> dict[str, str]:
    tips = {}
    labelled: list[tuple[float, float]] = []
    for point in points:
        place, gid = (point.intensity, point.rate), f"mark-{point.number}"
        colour, marker = (_FAULTED, "^") if point.faulted else (_HEALTHY, "o")
        fill = "none" if point.estimated else colour
        axes.plot(*place, marker, color=colour, ms=6.5, mew=1, mfc=fill, gid=gid)
        tips[gid] = f"{point.number}. {brief_name(point.name, 80)}: {flop_rate(point.rate)}"
        x, y = axes.transData.transform(place)
        if all(abs(x - a) > 16 or abs(y - b) > 11 for a, b in labelled):
            labelled.append((x, y))
            _label(axes, str(point.number), place, (6, -1), "left")
    return tips


def _label(
    axes: Axes, text: str, place: tuple[float, float], shift: tuple[int, int], side: str
) -> None:
    axes.annotate(text, place, shift, textcoords="offset points", ha=side, va="center", size=8.5)
