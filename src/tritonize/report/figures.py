"""Which charts a device's records call for, and what each one's caption must own up to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tritonize.records.figures import counted
from tritonize.records.timing import EAGER
from tritonize.report import plots, processor, speedups
from tritonize.report.contests import Contest, time_of
from tritonize.report.drawing import Look
from tritonize.report.wording import flop_rate, inputs_of, microseconds

# Each bar is several elements of the page, and each plot a tenth of a second.
MAX_BARS = 120
MAX_SWEEPS = 24
MAX_CONTENDERS = 10
_MAX_NUMBERED = 24
_MAX_THREAD_PLOTS = 4


@dataclass(frozen=True)
class Panel:
    title: str
    svg: str
    caption: str = ""


@dataclass(frozen=True)
class Gallery:
    """One section of charts."""

    title: str
    text: str
    legend: Mapping[str, Look]
    panels: list[Panel]
    key: Mapping[str, int] = field(default_factory=dict)
    """The number that stands for each problem."""


def galleries_of(
    contests: Sequence[Contest], looks: Mapping[str, Look], on_cpu: bool, name: str
) -> list[Gallery]:
    drawn = dict(list(looks.items())[:MAX_CONTENDERS])
    return [
        *_speedups(contests, drawn, name),
        *_sizes(contests, drawn, name),
        *_threads(contests, drawn, name),
        *_ceilings(contests, drawn, on_cpu, name),
    ]


def _speedups(
    contests: Sequence[Contest], looks: Mapping[str, Look], name: str
) -> Iterator[Gallery]:
    rivals = {contender: look for contender, look in looks.items() if contender != EAGER}
    if not any(e.speedup() for c in contests for who, e in c.entries.items() if who in rivals):
        return
    if len(contests) * len(rivals) > MAX_BARS:
        text = (
            f"The share of all {len(contests):,} cases in which a contender is correct and at "
            "least so fast. The ranking has a bar for each."
        )
        panel = Panel("", speedups.curve_svg(contests, rivals, f"{name}-curve"))
        yield Gallery("Speed-up", text, rivals, [panel])
        return
    limits = speedups.limits_of(contests)
    half = math.ceil(len(contests) / 2)
    panels = [
        Panel("", speedups.bars_svg(part, rivals, limits, f"{name}-bars-{index}"))
        for index, part in enumerate((contests[:half], contests[half:]))
        if part
    ]
    text = (
        "Each bar is held against eager in the same run. Its whisker spans the ratios that the "
        "two 95% intervals allow. A pale bar is of a candidate that is not known to be correct."
    )
    yield Gallery("Speed-up", text, rivals, panels)


def _sizes(contests: Sequence[Contest], looks: Mapping[str, Look], name: str) -> Iterator[Gallery]:
    sweeps = sorted(plots.sweeps_of(contests).items(), key=lambda item: -len(item[1]))
    small = len(sweeps) > 4
    panels = [
        Panel(title, plots.sizes_svg(own, looks, small, f"{name}-sizes-{n}"), _holes(own, looks))
        for n, (title, own) in enumerate(sweeps[:MAX_SWEEPS])
    ]
    text = "Solid lines are device time, with its interval. Dotted lines are wall time a call."
    if len(sweeps) > MAX_SWEEPS:
        text += (
            f" Of {len(sweeps):,} problems with several sizes, these are the {MAX_SWEEPS} with "
            "the most. The ranking has every time."
        )
    if panels:
        yield Gallery("Time over size", text, looks, panels)


def _holes(sweep: Sequence[Contest], looks: Mapping[str, Look]) -> str:
    sentences = []
    for name in looks:
        timed = sum(name in c.entries and bool(time_of(c.entries[name].record)) for c in sweep)
        if timed < len(sweep):
            sentences.append(
                f"{name} is missing at {len(sweep) - timed:,} of {len(sweep):,} sizes."
            )
    return " ".join(sentences)


def _threads(
    contests: Sequence[Contest], looks: Mapping[str, Look], name: str
) -> Iterator[Gallery]:
    cases = [(c.case, times) for c in contests if (times := processor.times_by_threads(c))]
    largest = sorted(cases, key=lambda pair: -pair[0].elements)[:_MAX_THREAD_PLOTS]
    panels = [
        Panel(
            f"{case.problem} {inputs_of(case)}",
            processor.case_threads_svg(times, looks, f"{name}-threads-{index}"),
            " ".join(f"{contender} is missing." for contender in looks if contender not in times),
        )
        for index, (case, times) in enumerate(largest)
    ]
    text = "The median time of a call on each number of threads."
    if len(cases) > len(largest):
        text += f" Of {len(cases):,} cases, these are the {len(largest)} largest."
    if panels:
        yield Gallery("Time over threads", text, looks, panels)


def _ceilings(
    contests: Sequence[Contest], looks: Mapping[str, Look], on_cpu: bool, name: str
) -> Iterator[Gallery]:
    ceilings = plots.ceilings_of(contests)
    if ceilings is None:
        return
    arithmetic, traffic = plots.marks_of(contests, looks)
    problems = dict.fromkeys(mark.case.problem for mark in traffic)
    numbers = {problem: number for number, problem in enumerate(problems, 1)}
    numbers = numbers if 1 < len(numbers) <= _MAX_NUMBERED else {}
    panels = []
    if arithmetic:
        units = plots.units_of(contests)
        svg = plots.roofline_svg(arithmetic, ceilings, units, looks, numbers, f"{name}-roofline")
        idle = len(traffic) - len(arithmetic)
        caption = f"Left out, for having no counted FLOPs: {counted(idle, 'record')}." * bool(idle)
        panels.append(Panel("Arithmetic", svg, caption))
    if traffic:
        svg = plots.traffic_svg(traffic, ceilings, looks, numbers, f"{name}-traffic")
        caption = (
            f"A call takes at least {microseconds(ceilings.launch_us)} \u00b5s: the sloping roof."
        )
        panels.append(Panel("Memory traffic", svg, caption))
    rates = [f"{level.name} {level.gb_per_s:,.0f} GB/s" for level in ceilings.memory]
    rates += [f"{unit} {flop_rate(rate)}" for unit, rate in ceilings.flops_per_s.items()]
    text = (
        "The work is counted from the reference, so the contenders of a case stand in one column, "
        f"and higher is faster. The newest ceilings measured on this device: {', '.join(rates)}."
    )
    if panels:
        yield Gallery("Roofline", text, looks, panels, numbers)
    if on_cpu:
        panels = [
            Panel("Bandwidth by cache level", processor.levels_svg(ceilings, f"{name}-levels"))
        ]
        if len(ceilings.scaling) > 1:
            svg = processor.threads_svg(ceilings, f"{name}-threads")
            panels.append(Panel("Scaling over threads", svg))
        yield Gallery("The processor", "What this CPU was measured to reach.", {}, panels)
