"""The tables of `nsys stats`, as CSV or in columns, alone or several among other output."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.numbers import (
    AmbiguousNumberError,
    base_unit,
    decimal_mark,
    parse_number,
)
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.readers.tables import find_tables
from tritonize.doctor.timelines.names import MIGRATION, copy_name, range_kind
from tritonize.doctor.timelines.record import Timeline, Total

_HEADING = re.compile(r"(.*?)\s*(?:\(([^()]*)\))?", re.DOTALL)
_RULE = re.compile(r" *-{2,}(?: +-{2,}){2,} *")
_API = re.compile(r"(cu|cuda|hip)[A-Z]\w*")
_COPY = re.compile(r"\[CUDA (?:(Unified Memory )?memcpy (Unified )?([\w-]+)|memset)\]", re.I)
_DIRECTION = re.compile(r"([a-z])[a-z]*?-?to-?([a-z])[a-z]*")
_COUNTS = ("instances", "num calls", "count", "calls", "operations")
_NAMES = ("name", "operation", "range", "kernel name")
_PREFETCHED_BYTES = 2e6


@dataclass
class _Table:
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]
    commas: bool = False
    """Between its cells, so that it was written with a decimal point."""


def recognises(opened: Opened) -> bool:
    return any(_tables(opened.head_text))


def _columns(header: list[str]) -> dict[str, tuple[int, str]]:
    """The place and the unit of each."""
    parts = (_HEADING.fullmatch(cell[:80]) for cell in header)
    return {part[1].lower(): (place, part[2] or "") for place, part in enumerate(parts) if part}


def _kind(header: list[str]) -> str:
    names = _columns(header).keys()
    if not names & {*_NAMES}:
        return ""
    if {"start", "duration", "corrid"} <= names:
        return "gpu_trace" if "strm" in names else "api_trace" if "tid" in names else ""
    if {"start", "duration", "tid", "rangeid"} <= names:
        return "nvtx_trace"
    if names & {*_COUNTS} and names & {"avg", "average"}:
        return "sum" if "total time" in names else "sizes" if "total" in names else ""
    return ""


def _tables(text: str) -> Iterator[_Table]:
    # Every header is looked for, so that one table ends where any other begins.
    def is_header(cells: list[str]) -> bool:
        return sum(bool(re.search(r"\((%|[num]?s|MB|Mi?B|KiB)\)$", cell)) for cell in cells) > 1

    for table in find_tables(text, ")", lambda cells: is_header(cells) or bool(_kind(cells))):
        if _kind(table.header):
            yield _Table(table.header, table.rows(), table.delimiter == ",")
    lines = text.split("\n") if "--  --" in text else []
    for number, line in enumerate(lines):
        if number and _RULE.fullmatch(line):
            starts = [dashes.start() for dashes in re.finditer("-+", line)]
            if _kind(header := _cut(lines[number - 1], starts)):
                body = takewhile(lambda at: lines[at].strip(), range(number + 1, len(lines)))
                yield _Table(header, _cut_all(lines, list(body), starts))


def _cut(line: str, starts: list[int]) -> list[str]:
    return [line[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)]


def _cut_all(
    lines: list[str], places: list[int], starts: list[int]
) -> Iterator[tuple[int, list[str]]]:
    return ((place + 1, _cut(lines[place], starts)) for place in places)


def read(opened: Opened) -> Profile:
    timeline = Timeline(tool="nsys")
    found = 0
    if (last := opened.text.rpartition("\n")[2])[:1].isdigit() and last.count('"') % 2:
        raise opened.refusal("its last line is cut short.")
    for table in _tables(opened.text):
        rows = _Rows(table, opened)
        try:
            _TAKERS[_kind(table.header)](rows, timeline)
        except AmbiguousNumberError as error:
            raise opened.refusal(f"line {rows.line}: {error}") from None
        except (OverflowError, ValueError):
            raise opened.refusal(f"line {rows.line} has a time that is out of range.") from None
        found += rows.count
    if not found:
        raise opened.refusal("its tables of `nsys stats` have no rows.")
    return Profile("Nsight Systems statistics", timeline=timeline)


class _Rows:
    """A table's rows in turn, with the cells of the current one by name."""

    def __init__(self, table: _Table, opened: Opened) -> None:
        self._table, self._opened, self.columns = table, opened, _columns(table.header)
        self._cells: list[str] = []
        self._mark: str | None = None
        self.line = self.count = 0

    def __iter__(self) -> Iterator["_Rows"]:
        width = max(place for place, _ in self.columns.values()) + 1
        name = next(self.columns[name][0] for name in _NAMES if name in self.columns)
        time = next(
            self.columns[n][0] for n in ("start", "total time", "total") if n in self.columns
        )
        for line, cells in self._table.rows:
            self.line, self._cells = line, cells
            numbers = sum(cell[:1].isdigit() for cell in cells[:width])
            # Anything else between the rows is a program's output, or nsys's progress.
            if (
                len(cells) > max(name, time)
                and cells[name]
                and cells[time].lstrip("-")[:1].isdigit()
            ):
                self._mark = self._mark or decimal_mark(cells)
                self.count += 1
                yield self
            elif numbers >= 2 and numbers >= len(list(filter(None, cells))) - 2:
                raise self._opened.refusal(
                    f"line {self.line} is cut short, or lacks a name or a time."
                )

    def text(self, *names: str) -> str:
        place = next((self.columns[name][0] for name in names if name in self.columns), None)
        return self._cells[place] if place is not None and place < len(self._cells) else ""

    def number(self, *names: str, whole: bool = False) -> float | None:
        text = self.text(*names)
        mark = self._mark or ("." if self._table.commas and "." in text and not whole else None)
        if names == ("bytes",) and text[-4:-3] in (".", ",") and not whole:
            mark = text[-4]  # nsys prints scaled sizes with three decimals.
        return float(text) if text.isdecimal() else parse_number(text, mark, whole)

    def time(self, name: str) -> float:
        factor, base = base_unit(self.columns[name][1].lower() or "ns")
        value = self.number(name, whole=factor < 1e-8)
        if value is None or base != "s":
            raise self._opened.refusal(f"line {self.line}: `{name}` is no time.")
        return value * factor * 1e6

    def link(self) -> int | None:
        value = self.number("corrid", whole=True)
        return None if value is None else int(value)


def _work_name(name: str, source: str = "", target: str = "", size: float | None = None) -> str:
    if not (copy := _COPY.fullmatch(" ".join(name.split()))):
        return name
    if not copy[3]:
        return "Memset"
    direction = _DIRECTION.sub(
        lambda ends: f"{ends[1].upper()}to{ends[2].upper()}", copy[3].lower()
    )
    if not (copy[1] or copy[2]):
        return copy_name(direction, source.title(), target.title())
    # These tables do not say why pages moved, but a prefetch moves whole blocks of 2 MiB.
    return copy_name("prefetch") if (size or 0) >= _PREFETCHED_BYTES else f"{MIGRATION} {direction}"


def _gpu_trace(rows: _Rows, timeline: Timeline) -> None:
    for row in rows:
        factor = base_unit(row.columns.get("bytes", (0, ""))[1])[0]
        size = row.number("bytes", whole=factor == 1)
        size = None if size is None else round(size * factor)
        name = _work_name(row.text("name"), row.text("srcmemkd"), row.text("dstmemkd"), size)
        stream = row.text("device"), row.text("strm")
        timeline.work.add(row.time("start"), row.time("duration"), name, stream, row.link(), size)
        timeline.device = timeline.device or re.sub(r" \(\d+\)$", "", stream[0][:80]) or None
    timeline.reports |= {"gpu_trace"}


def _api_trace(rows: _Rows, timeline: Timeline) -> None:
    for row in rows:
        start, length = row.time("start"), row.time("duration")
        timeline.calls.add(start, length, row.text("name"), row.text("tid"), row.link())
    timeline.reports |= {"api_trace"}


def _nvtx_trace(rows: _Rows, timeline: Timeline) -> None:
    for row in rows:
        if range_kind(name := row.text("name").removeprefix(":")) and row.text("duration"):
            timeline.ranges.add(row.time("start"), row.time("duration"), name, row.text("tid"))
    timeline.reports |= {"nvtx_trace"}


def _sum(rows: _Rows, timeline: Timeline) -> None:
    """Reports overlap: `cuda_gpu_sum` repeats the kernels, and other tables are not CUDA's."""
    known = {row.name for row in timeline.work_totals + timeline.call_totals}
    for row in rows:
        name, category = _work_name(row.text(*_NAMES)), row.text("category")
        on_host = category == "CUDA_API" or bool({"num calls", "calls"} & row.columns.keys())
        foreign = {"range", "style", "pid"} & row.columns.keys()
        if foreign or name in known or (on_host and not _API.fullmatch(name)):
            continue
        count, time = row.number(*_COUNTS, whole=True), row.time("total time")
        if count is None or not (0 <= time < 1e15 and 0 <= count < 1e15):
            raise ValueError
        totals = timeline.call_totals if on_host else timeline.work_totals
        totals.append(Total(name, int(count), time))
        copies = name.startswith(("Memcpy", "Memset", MIGRATION))
        timeline.reports |= {"api_sum" if on_host else "copy_sum" if copies else "kernel_sum"}


def _sizes(rows: _Rows, timeline: Timeline) -> None:
    """No rule needs the sizes, but a folder of reports must read."""
    if sum(1 for _ in rows):
        timeline.reports |= {"sizes"}


_TAKERS = {
    "gpu_trace": _gpu_trace,
    "api_trace": _api_trace,
    "nvtx_trace": _nvtx_trace,
    "sum": _sum,
    "sizes": _sizes,
}
