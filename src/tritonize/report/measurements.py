"""The result of `bench`: a table for each run."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.benchmark import Benchmark, Match
from tritonize.records.figures import byte_size, counted
from tritonize.records.measurement import Measurement
from tritonize.records.roofline import Roofline
from tritonize.records.timing import EAGER
from tritonize.report.columns import Columns
from tritonize.report.contests import entries, time_of
from tritonize.report.times import time_cells, times_table, versus
from tritonize.report.wording import absence, factor, inputs_of, microseconds, printable, reasons

_LABELS = {"unchecked": " (unchecked)", "unverifiable": " (unverified)"}


def benchmark_report(benchmark: Benchmark) -> Iterator[RenderableType]:
    runs = [list(run) for _, run in itertools.groupby(benchmark.records, lambda row: row.run)]
    for run in runs:
        yield Text(printable(f"{run[0].case.problem} {inputs_of(run[0].case)}".strip()), "bold")
        if benchmark.timed:
            yield _table(run)
            yield from _remarks(run)
            yield from _outcomes(run, [m for m in benchmark.matches if m.run == run[0].run])
        else:
            for row in (row for row in run if row.checked != "baseline"):
                why = [row.gap] if row.checked == "wrong" else row.notes
                yield Text(printable(f"{row.contender}: {' '.join(map(str, why)) or row.checked}"))
        yield ""
    if benchmark.timed:
        yield from _setting(runs[-1][0], _units(benchmark.records))
    else:
        yield Text("There is no GPU here, so nothing was timed.", "bold")
    if benchmark.output:
        added = counted(len(benchmark.records), "record")
        yield Text(printable(f"Added {added} to {benchmark.output}."))
    if benchmark.csv:
        yield Text(printable(f"Wrote {benchmark.csv}."))
    if not benchmark.timed:
        yield Text("Next: run this on a GPU, or time PyTorch code with --device cpu.")


def _table(run: Sequence[Measurement]) -> Columns:
    table = times_table("call us" if run[0].machine.kind == "cpu" else "device us")
    for entry in entries(run, run):
        row = entry.record
        name = printable(row.contender + _LABELS.get(row.checked, ""))
        if row.device_us is None or row.wall_us is None:
            table.add(name, absence(row) or "", style="red")
            continue
        against = versus(time_of(row), time_of(entry.baselines.get(EAGER)))
        cells = time_cells(
            row.device_us,
            "flagged" if row.flags else "" if row is run[0] else against,
            row.share_of_bound,
            row.wall_us,
            row.peak_bytes,
            row.compile_seconds,
        )
        table.add(name, *cells, style="red" if row.flags else "")
    return table


def _remarks(run: Sequence[Measurement]) -> Iterator[Text]:
    if line := next((row.roofline for row in run if row.roofline), None):
        yield Text(_bound(line))
    for row in run:
        if row.us_by_threads and row.device_us and row.machine.threads:
            times = {**row.us_by_threads, row.machine.threads: row.device_us.median}
            steps = ", ".join(f"{n}: {microseconds(time)} us" for n, time in times.items())
            yield Text(printable(f"{row.contender} by threads: {steps}."))
    for row in run:
        yield from (Text(printable(f"{row.contender}: {why}"), "red") for why in reasons(row))
    timed = [row.contender for row in run if row.device_us]
    for note in dict.fromkeys(note for row in run for note in row.notes):
        whose = [row.contender for row in run if note in row.notes]
        label = "" if set(timed) <= set(whose) else f"{', '.join(whose)}: "
        yield Text(printable(label + note), "yellow")


def _bound(line: Roofline) -> str:
    costs = line.costs
    if line.bound == "unknown":
        return f"No bound is known. Not counted: {', '.join(costs.uncounted)}."
    level = "" if line.level == line.ceilings.memory[-1].name else f" from {line.level}"
    work = {
        "memory": f"moving {byte_size(costs.compulsory_bytes)}{level} takes",
        "compute": f"{_flops(sum(costs.flops.values()))} take",
        "launch": "an empty call takes",
    }[line.bound]
    uncounted = f" Not counted: {', '.join(costs.uncounted)}." if costs.uncounted else ""
    return f"Bound by {line.bound}: {work} {microseconds(line.floor_us)} us.{uncounted}"


def _outcomes(run: Sequence[Measurement], matches: Sequence[Match]) -> Iterator[Text]:
    """Each candidate against its strongest rival."""
    for row in run:
        if own := [match for match in matches if match.contender == row.contender]:
            match = min(own, key=lambda match: match.speedup)
            verb = {
                "faster": f"is {factor(match.speedup)} as fast as",
                "tie": "ties with",
                "slower": f"takes {factor(1 / match.speedup)} as long as",
            }[match.outcome]
            clock = ", in wall time: the host holds them back" * (match.clock == "wall")
            rival = match.rival + ", its strongest rival" * (len(own) > 1)
            yield Text(printable(f"{row.contender} {verb} {rival}{clock}."), "bold")


def _units(records: Sequence[Measurement]) -> set[str]:
    """The kinds of arithmetic that the problem does. The other ceilings bound nothing here."""
    counts = (row.roofline.costs.flops for row in records if row.roofline)
    return {unit for flops in counts for unit, count in flops.items() if count}


def _setting(row: Measurement, units: set[str]) -> Iterator[Text]:
    machine, limits = row.machine, row.roofline.ceilings if row.roofline else None
    parts = [machine.device, f"torch {machine.versions.get('torch')}"]
    if machine.kind == "cpu":
        parts += [f"{machine.threads} threads", "warm caches"]
    else:
        parts += [f"Triton {machine.versions.get('triton')}", "device time from a cold L2"]
    yield Text(printable(", ".join(parts) + "."), "dim")
    if limits is None:
        return
    rates = [f"{level.name} {level.gb_per_s:,.0f} GB/s" for level in limits.memory]
    rates += [
        f"{unit} {_flops(rate)}/s" for unit, rate in limits.flops_per_s.items() if unit in units
    ]
    yield Text(f"Ceilings: {', '.join(rates)}.", "dim")
    if len(limits.scaling) > 1:
        steps = (
            f"{s.threads}: {s.gb_per_s:,.0f} GB/s, {_flops(s.flops_per_s)}/s"
            for s in limits.scaling
        )
        yield Text(f"By threads: {'; '.join(steps)}.", "dim")


def _flops(count: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}FLOP"
        count /= 1000
    return f"{count:{'.3g' if count < 999.5 else ',.0f'}} TFLOP"
