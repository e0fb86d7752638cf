"""A comparison, on one screen."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted
from tritonize.report.columns import Columns
from tritonize.report.comparison import LEAST_US, Change, Comparison, Subject
from tritonize.report.wording import microseconds, printable, shortened

_LISTED = 30
_COLOURS = {"broken": "red", "slower": "red", "faster": "green", "mended": "green"}


def comparison_report(comparison: Comparison) -> Iterator[RenderableType]:
    rows = comparison.rows
    counts = Counter(row.status for row in rows)
    verdict = (
        (f"{counted(comparison.regressions, 'regression')}. ", "bold red")
        if comparison.regressions
        else ("No regression. ", "bold green")
    )
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    yield Text.assemble(verdict, f"Of {counted(len(rows), 'row')}: {tally}.")
    named = len({row.device for row in [*rows, *comparison.only_old, *comparison.only_new]}) > 1
    timed = [row for row in rows if row.ratio]
    if len(timed) > _LISTED:
        timed = [row for row in timed if row.status != "same"]
    if timed:
        yield from ("", _table(timed[:_LISTED], named, comparison), *_rest(timed))
    for status in ("broken", "mended", "untimed"):
        yield from _listing(
            status.capitalize(),
            [
                f"{_name(row, named)}: {shortened(row.detail, 300)}"
                for row in rows
                if row.status == status
            ],
            _COLOURS.get(status, ""),
        )
    yield from _listing("Only in OLD", [_name(row, named) for row in comparison.only_old])
    yield from _listing("Only in NEW", [_name(row, named) for row in comparison.only_new])
    yield from _listing("Also different", comparison.differences, "yellow")
    if not any(row.ratio for row in rows):
        yield from ("", Text("No row has a time on both sides, so no speed was compared."))
        return
    limits = (
        f"A change counts beyond the noise and beyond {100 * comparison.threshold:g}% of device "
        f"time, or {100 * comparison.wall_threshold:g}% of wall time where launches bound a call."
    )
    yield from ("", Text(limits, "dim"))


def _name(row: Subject, with_device: bool) -> str:
    case = f"{row.problem} {shortened(row.inputs, 80)}".rstrip()
    return f"{row.contender} on {case}" + f" ({row.device})" * with_device


def _table(rows: Sequence[Change], with_device: bool, comparison: Comparison) -> Columns:
    table = Columns("", ["old us", "new us", "change", "status"])
    for row in rows:
        assert row.old_us and row.new_us and row.ratio
        table.add(
            printable(_name(row, with_device)),
            microseconds(row.old_us.median),
            microseconds(row.new_us.median),
            f"{row.ratio - 1:+,.1%}",
            row.status + " (wall)" * (row.clock == "wall"),
            style=_COLOURS.get(row.status, ""),
            remark=_why_the_same(row, comparison) if row.status == "same" else "",
        )
    return table


def _why_the_same(row: Change, comparison: Comparison) -> str:
    """Empty for a change within the threshold, which surprises nobody."""
    assert row.old_us and row.new_us
    fast, slow = sorted((row.old_us, row.new_us), key=lambda time: time.median)
    threshold = comparison.wall_threshold if row.clock == "wall" else comparison.threshold
    if slow.median - fast.median <= fast.median * threshold:
        return ""
    if fast.high >= slow.low:
        old, new = (
            f"{microseconds(time.low)} to {microseconds(time.high)}"
            for time in (row.old_us, row.new_us)
        )
        return f"noisy: the 95% intervals overlap ({old} us, and {new} us)"
    if slow.median - fast.median <= LEAST_US:
        return f"{LEAST_US:g} us or less is within the timer's own cost"
    return f"noisy: the 95% intervals are too close for {counted(len(comparison.rows), 'row')}"


def _listing(title: str, lines: Sequence[str], colour: str = "") -> Iterator[RenderableType]:
    if lines:
        yield from ("", Text(f"{title}:", f"bold {colour}"))
        yield from (Text(printable(f"- {line}")) for line in lines[:_LISTED])
        yield from _rest(lines)


def _rest(items: Sequence[object]) -> Iterator[RenderableType]:
    if len(items) > _LISTED:
        yield Text(f"and {len(items) - _LISTED:,} more, which --json lists.")
