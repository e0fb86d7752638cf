"""Speed-ups over eager: bars for a few cases, a curve for many, and the README's chart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from tritonize.errors import InputError
from tritonize.records.measurement import Measurement
from tritonize.records.store import moment
from tritonize.records.timing import COMPILED, EAGER, TRITON
from tritonize.report.contests import Contest, Entry, contests_by_device, without_former_inputs
from tritonize.report.drawing import (
    INK,
    WIDTH,
    Look,
    axes_in,
    canvas,
    log_axis,
    looks_of,
    svg_of,
)
from tritonize.report.wording import absence, brief_inputs, factor, shortened

_LINE = 0.175
"""The height of a bar or of a case's name, in inches."""
_GAP = 0.45
"""Between cases, in lines."""
_SIZES = ("small", "large")
_AXIS = "times as fast as eager, in device time"

Limits = tuple[float, float]


def limits_of(contests: Sequence[Contest]) -> Limits:
    """One scale for all panels, with room on the right for the figures."""
    ratios = [r for c in contests for entry in c.entries.values() if (r := entry.speedup())]
    low = min([0.9, *(ratio.low for ratio in ratios)])
    high = max([2.0, *(ratio.high for ratio in ratios)])
    remarked = any(_caveats(entry.record) for c in contests for entry in c.entries.values())
    room = 0.5 if remarked else 0.2
    return low / (high / low) ** 0.03, high * (high / low) ** room


def _caveats(record: Measurement) -> list[str]:
    if record.checked in ("unchecked", "unverifiable"):
        return [record.checked] * (record.device_us is not None)
    return ["part PyTorch"] * bool(record.torch_ops)


def bars_svg(
    contests: Sequence[Contest], looks: Mapping[str, Look], limits: Limits, name: str
) -> str:
    with canvas(WIDTH, _lines(len(contests), looks) * _LINE + 0.55) as figure:
        _draw_bars(axes_in(figure, 0.15, 0.5, 0.15, 0.05), contests, looks, limits)
        return svg_of(figure, name)


def _lines(cases: int, looks: Mapping[str, Look]) -> float:
    return cases * (1 + len(looks) + _GAP)


def _draw_bars(
    axes: Axes, contests: Sequence[Contest | None], looks: Mapping[str, Look], limits: Limits
) -> None:
    """Bars start at 1x on a logarithmic scale, so half and double are equally long."""
    log_axis(axes.xaxis, *limits, _AXIS, "x")
    axes.set(ylim=(_lines(len(contests), looks) - 0.5, -0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    for index, contest in enumerate(contests):
        if contest is None:
            continue
        top = _lines(index, looks)
        problem = shortened(contest.case.problem, 30)
        title = f"{problem}  \u00b7  {shortened(brief_inputs(contest.case), 58 - len(problem))}"
        axes.text(limits[0], top, title.rstrip(" \u00b7"), va="center", size=9.5, weight="bold")
        axes.plot([1, 1], [top + 0.5, top + len(looks) + 0.5], color=INK, linewidth=0.9, zorder=3)
        for line, (name, look) in enumerate(looks.items(), 1):
            _draw_bar(axes, top + line, name, contest.entries.get(name), look)


def _draw_bar(axes: Axes, y: float, name: str, entry: Entry | None, look: Look) -> None:
    ratio = entry.speedup() if entry else None
    if entry is None or ratio is None:
        why = absence(entry.record if entry else None) or "eager has no time in its run"
        end, label, slant = 1.0, f"{shortened(name, 22)}: {why}", "italic"
    else:
        doubted = entry.record.checked not in ("correct", "baseline")
        remarks = ["tie"] * (ratio.outcome == "tie") + _caveats(entry.record)
        end, label, slant = max(ratio.high, 1), ", ".join([factor(ratio.value), *remarks]), "normal"
        axes.barh(
            y,
            ratio.value - 1,
            0.8,
            left=1,
            color=look.colour,
            alpha=0.4 if doubted else 1,
            gid="speedup",
        )
        axes.plot([ratio.low, ratio.high], [y, y], "|-", color=INK, lw=1, mew=1, gid="interval")
    # Where most bars point left, a long remark has no room on the right.
    low, high = axes.get_xlim()
    flip = ratio is None and high * low < 1
    axes.annotate(
        label,
        (end, y),
        xytext=(-4 if flip else 4, 0),
        textcoords="offset points",
        ha="right" if flip else "left",
        va="center_baseline",
        size=9,
        style=slant,
    )


def curve_svg(contests: Sequence[Contest], looks: Mapping[str, Look], name: str) -> str:
    """fast_p for every p. A case that is not correct, or has no ratio, never lifts the curve."""
    with canvas(WIDTH, 3.2) as figure:
        axes = axes_in(figure, 0.65, 0.5, 0.15, 0.1)
        low, high = limits_of(contests)
        log_axis(axes.xaxis, low, high, f"at least this many {_AXIS}", "x")
        axes.set(ylim=(0, 102), ylabel="% of all cases")
        axes.grid(True)
        axes.axvline(1, color=INK, linewidth=0.9)
        for contender, look in looks.items():
            values = sorted(
                ratio.value
                for contest in contests
                if (entry := contest.entries.get(contender))
                and entry.record.checked in ("correct", "baseline")
                and (ratio := entry.speedup())
            )
            if values:
                shares = [100 * left / len(contests) for left in range(len(values), -1, -1)]
                axes.step([low, *values], shares, where="post", color=look.colour)
        return svg_of(figure, name)


def readme_chart(measurements: Sequence[Measurement]) -> str:
    """An SVG file: each problem at its smallest and at its largest size, side by side."""
    records = without_former_inputs([m for m in measurements if m.machine.kind != "none"])
    devices = contests_by_device(records)
    if len(devices) != 1:
        held = ", ".join(devices) or "none"
        raise InputError(f"The chart needs times from one device; these records have {held}.")
    [(device, contests)] = devices.items()
    sizes = _small_and_large(contests)
    panels = {f"{size.capitalize()} inputs": [own.get(size) for own in sizes] for size in _SIZES}
    looks = looks_of([COMPILED, TRITON])
    limits = limits_of([contest for panel in panels.values() for contest in panel if contest])
    timed = [entry.record for contest in contests for entry in contest.entries.values()]
    height = _lines(len(sizes), looks) * _LINE + 1.55
    with canvas(2 * WIDTH, height) as figure:
        for column, (title, panel) in enumerate(panels.items()):
            axes = axes_in(figure, column * WIDTH + 0.15, 0.8, (1 - column) * WIDTH + 0.15, 0.75)
            axes.set_title(title, loc="left", size=12, weight="bold")
            _draw_bars(axes, panel, looks, limits)
        handles = [Patch(color=look.colour, label=name) for name, look in looks.items()]
        figure.legend(handles=handles, loc="upper left", ncols=2, frameon=False)
        figure.text(0.15 / (2 * WIDTH), 0.06 / height, _footnote(device, timed), size=9)
        return svg_of(figure, "readme")


def _small_and_large(contests: Sequence[Contest]) -> list[dict[str, Contest]]:
    """For each problem. The suite's task names the size, even where its inputs are not known."""
    problems: dict[str, dict[str, Contest]] = defaultdict(dict)
    for contest in sorted(contests, key=lambda c: (-c.case.elements, c.case.inputs)):
        task = next(iter(contest.entries.values())).record.task.rpartition("@")[0]
        problem, _, size = task.rpartition("_")
        if size not in _SIZES:
            problem = contest.case.problem
            size = "small" if problems[problem] else "large"
        problems[problem][size] = contest
    return [problems[name] for name in sorted(problems)]


def _footnote(device: str, records: Sequence[Measurement]) -> str:
    parts = [shortened(device, 40)]
    for library, title in (("torch", "torch"), ("triton", "Triton")):
        if found := sorted({m.machine.versions.get(library, "") for m in records} - {""}):
            parts.append(shortened(f"{title} {' and '.join(found)}", 40))
    parts.append(max(map(moment, records)).date().isoformat())
    return f"{', '.join(parts)}. Medians, with whiskers from the 95% intervals; {EAGER} is 1x."
