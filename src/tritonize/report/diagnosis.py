"""A diagnosis, on one screen."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.diagnosis import Access, Change, CpuSummary, Diagnosis, Finding
from tritonize.records.diagnosis import KernelSummary as Kernel
from tritonize.records.diagnosis import TimelineSummary as Timeline
from tritonize.records.figures import byte_size, counted, percent
from tritonize.report import diagnosis_wording as say
from tritonize.report.columns import Columns, Hanging
from tritonize.report.wording import printable, shortened

EXPLAINED = 3
"""Findings that get their evidence and advice, unless all are asked for."""
ROWS = 5
CPU_RUNS = 3
_SUBJECTS = {"finding": "{rule} ({subject})", "time": "{subject}", "kernel": "kernel {subject}"}
_STYLES = {"gone": "green", "better": "green", "new": "red", "worse": "red", "unknown": "yellow"}


def _words(label: str, text: str, style: str = "") -> Hanging:
    return Hanging(label, Text(printable(text), style))


def _command(indent: int, command: str) -> Text:
    """A bare Text is never broken, so it can be copied."""
    return Text(" " * indent + printable(command), "cyan")


def diagnosis_report(found: Diagnosis, everything: bool = False) -> Iterator[RenderableType]:
    rows = sys.maxsize if everything else ROWS
    files = [source.file for source in found.sources]
    origin = counted(len(files), "file")
    if len(files) == 1:
        origin = f"{say.file_name(files[0], 40)} ({shortened(found.sources[0].format, 60)})"
    style = "bold" if found.findings or say.unexplained_idling(found) else "bold green"
    yield Hanging("", Text.assemble((f"{say.headline(found)}.", style), f" Read {origin}."))
    kernels = say.slowest_first(found)
    foremost = [finding.file for finding in found.findings[:1]]
    timelines = sorted(found.timelines, key=lambda timeline: timeline.file not in foremost)
    sections: list[Iterable[RenderableType]] = [
        *_findings(found.findings, len(files) > 1, everything),
        *(_timeline(t, len(files) > 1) for t in timelines[: rows if everything else 1]),
        _kernels(kernels, rows) if everything or not found.timelines else [],
        _accesses(found.accesses, rows) if everything or not found.findings else [],
        *(_cpu(run, rows) for run in found.cpu[: rows if everything else CPU_RUNS]),
        _gaps(found, rows),
        _changes(found.changes, rows) if found.changes is not None else [],
        _closing(found, everything),
    ]
    for section in map(list, sections):
        if section:
            yield from (Text(), *section)


def _findings(
    findings: Sequence[Finding], several: bool, everything: bool
) -> Iterator[list[RenderableType]]:
    explained = len(findings) if everything else EXPLAINED
    advised: dict[str, int] = {}
    for rank, finding in enumerate(findings[:explained], 1):
        lines: list[RenderableType] = [_title(rank, finding, 100 if everything else 70)]
        if finding.location:
            lines.append(_words("   At:  ", finding.location))
        if several and finding.file:
            lines.append(_words("   In:  ", finding.file))
        lines.append(_words("   Why: ", finding.evidence))
        advice, command = say.advice_of(finding)
        first = advised.setdefault(advice, rank)
        lines.append(_words("   Fix: ", advice if first == rank else f"As for {first}."))
        yield lines + [_command(8, command)] * bool(command)
    rest = findings[explained:]
    named = [_title(rank, finding, 40) for rank, finding in enumerate(rest[:ROWS], explained + 1)]
    more = f"and {len(rest) - ROWS:,} more. " * (len(rest) > ROWS)
    yield [*named, _words("   ", f"{more}--all explains each.", "dim")] if rest else []


def _title(rank: int, finding: Finding, width: int) -> Hanging:
    title = Text.assemble(
        (shortened(finding.rule, 40), "bold yellow"),
        (f"  {say.brief_name(finding.subject, width)}", "bold"),
        (f"  {say.saving(finding)}", "green"),
    )
    return Hanging(f"{rank}. ", title)


def _timeline(timeline: Timeline, several: bool) -> Iterator[RenderableType]:
    wall = timeline.wall_us
    if wall <= 0:
        return
    steps = f" over {counted(timeline.steps, 'step')}" if timeline.steps else ""
    place = f" in {say.file_name(timeline.file)}" * several
    busy = f"{timeline.device or 'The GPU'} was busy for {percent(timeline.gpu_busy_us / wall)}."
    title = f"Where {say.duration(wall)} went{steps}{place}. {busy * bool(timeline.gpu_busy_us)}"
    yield _words("", title, "bold")
    parts = sorted(timeline.breakdown_us.items(), key=lambda part: -part[1])
    for name, time in parts:
        if time / wall >= 0.005:
            yield _words(f"  {percent(time / wall):>4} {say.duration(time):>8}  ", name)


def _kernels(kernels: Sequence[Kernel], rows: int) -> Iterator[RenderableType]:
    shown = kernels[:rows]
    columns = {
        "time": [say.kernel_time(kernel) for kernel in shown],
        "launches": [f"{k.launches:,}" if k.time_us is not None else "-" for k in shown],
        "compute": [percent(kernel.compute_share) for kernel in shown],
        "DRAM": [percent(kernel.dram_share) for kernel in shown],
        "occupancy": [percent(kernel.occupancy) for kernel in shown],
        "regs": ["-" if kernel.registers is None else str(kernel.registers) for kernel in shown],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) - {"-"}}
    if columns:
        corner = f"{len(shown)} of {len(kernels):,} kernels" if kernels[rows:] else "kernel"
        table = Columns(corner, list(columns))
        room = 80 - sum(2 + max(map(len, [title, *cells])) for title, cells in columns.items())
        for kernel, *cells in zip(shown, *columns.values(), strict=True):
            table.add(say.brief_name(kernel.name, max(room, 20)), *cells)
        yield table


def _accesses(accesses: Sequence[Access], rows: int) -> Iterator[RenderableType]:
    shown = sorted(accesses, key=lambda access: -access.moved_bytes)[:rows]
    corner = f"{len(shown)} of {len(accesses):,} accesses" if accesses[rows:] else "access"
    table = Columns(corner, ["bits", "sector use", "moved", "read again"])
    for access in shown:
        table.add(
            f"{access.kind} at {shortened(access.location, 32)}",
            str(access.bits or "-"),
            percent(access.sector_use),
            byte_size(access.moved_bytes),
            byte_size(access.reread_bytes),
        )
    if shown:
        yield table


def _cpu(run: CpuSummary, rows: int) -> Iterator[RenderableType]:
    time = [] if run.wall_us is None else [say.duration(run.wall_us)]
    figures = [f"{name} {say.figure(value)}" for name, value in run.figures.items()]
    if facts := time + figures[:rows]:
        name = say.brief_name(run.name, 60)
        yield Hanging("", Text.assemble((f"{name}: ", "bold"), printable("; ".join(facts))))


def _gaps(found: Diagnosis, rows: int) -> Iterator[RenderableType]:
    """Gaps that one command fills are told as one."""
    gaps = say.gaps_of(found)
    for command in list(dict.fromkeys(gap.command for gap in gaps))[:rows]:
        own = [gap for gap in gaps if gap.command == command]
        rules = dict.fromkeys(rule for gap in own for rule in gap.rules)
        subjects = list(dict.fromkeys(name for gap in own for name in gap.subjects))
        names = f" (for {say.listed(subjects, 2 if rows == ROWS else rows)})" * bool(subjects)
        text = printable(f"{', '.join(rules)}{names}. To measure:")
        yield Hanging("", Text.assemble(("Not measured: ", "bold"), text))
        yield _command(2, command)


def _changes(changes: Sequence[Change], rows: int) -> Iterator[RenderableType]:
    moved = [change for change in changes if change.state != "same" or rows > ROWS]
    if not moved:
        yield Text("Nothing has changed." if changes else "Nothing could be compared.", "bold")
        return
    yield Text("What changed", "bold")
    for kind in _SUBJECTS:
        own = [change for change in moved if change.kind == kind]
        for change in own[:rows]:
            subject = say.brief_name(change.subject, 60 if rows > ROWS else 30)
            what = _SUBJECTS[kind].format(rule=change.rule, subject=subject)
            words = ": ".join(filter(None, [what, say.movement(change)]))
            # A kernel that comes or goes is neither good nor bad.
            neutral = kind == "kernel" and change.state in ("gone", "new")
            style = "" if neutral else _STYLES.get(change.state, "")
            yield _words(f"  {say.verdict(change):<6}  ", words, style)
        if own[rows:]:
            yield _words(" " * 10, f"and {len(own) - rows:,} more; --all lists them.", "dim")


def _closing(found: Diagnosis, everything: bool) -> Iterator[RenderableType]:
    notes = found.notes if everything else found.notes[:ROWS]
    yield from (_words("Note: ", note) for note in notes)
    unseen = {
        "other note": len(found.notes) - len(notes),
        "other timeline": len(found.timelines) - 1,
        "other CPU run": len(found.cpu) - CPU_RUNS,
    }
    left = [counted(count, noun) for noun, count in unseen.items() if count > 0]
    if left and not everything:
        yield _words("", f"--all also shows {' and '.join(left)}.", "dim")
    if found.output:
        yield Text(printable(f"Wrote {found.output}."))
