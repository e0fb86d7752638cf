"""The charts that only a CPU has: its cache levels, and what more threads bring."""

from collections.abc import Mapping

from tritonize.records.figures import byte_size, counted
from tritonize.records.roofline import Ceilings
from tritonize.records.store import is_time
from tritonize.report.contests import Contest, time_of
from tritonize.report.drawing import INK, MARGINS, WIDTH, Look, axes_in, canvas, log_axis, svg_of
from tritonize.report.wording import shortened

_HEIGHT = 2.8


def levels_svg(ceilings: Ceilings, name: str) -> str:
    labels = [
        shortened(level.name, 12) + (f"\n{byte_size(level.bytes)}" if level.bytes else "")
        for level in ceilings.memory
    ]
    rates = [level.gb_per_s for level in ceilings.memory]
    with canvas(WIDTH, _HEIGHT) as figure:
        axes = axes_in(figure, *MARGINS)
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
    with canvas(WIDTH, _HEIGHT) as figure:
        axes = axes_in(figure, *MARGINS)
        ideal = [count / threads[0] for count in threads]
        axes.plot(threads, ideal, "--", color=INK, linewidth=0.8, label="in proportion")
        for label, (gains, colour, marker) in lines.items():
            axes.plot(threads, gains, marker=marker, color=colour, label=label)
        axes.set(xlabel="threads", ylim=(0, None))
        axes.set_ylabel(f"times the rate on {counted(threads[0], 'thread')}")
        axes.locator_params("x", integer=True)
        axes.grid(True)
        axes.legend(frameon=False, fontsize=9, loc="upper left")
        return svg_of(figure, name)


def times_by_threads(contest: Contest) -> dict[str, dict[int, float]]:
    """For each trusted contender that was also timed on fewer threads."""
    found = {}
    for name, entry in contest.entries.items():
        record, time = entry.record, time_of(entry.record)
        fewer = {n: us for n, us in record.us_by_threads.items() if n > 0 and is_time(us)}
        if time and fewer:
            all_threads = {record.machine.threads: time.median} if record.machine.threads else {}
            found[name] = dict(sorted((fewer | all_threads).items()))
    return found


def case_threads_svg(
    times: Mapping[str, Mapping[int, float]], looks: Mapping[str, Look], name: str
) -> str:
    drawn = [time for own in times.values() for time in own.values()]
    with canvas(WIDTH, _HEIGHT) as figure:
        axes = axes_in(figure, *MARGINS)
        for contender, look in looks.items():
            if own := times.get(contender):
                axes.plot(list(own), list(own.values()), marker=look.marker, color=look.colour)
        log_axis(axes.yaxis, min(drawn) / 1.3, max(drawn) * 1.3, "microseconds a call")
        axes.set_xlabel("threads")
        axes.locator_params("x", integer=True)
        axes.grid(True)
        return svg_of(figure, name)
