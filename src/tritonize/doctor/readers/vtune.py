"""VTune's reports: the summary, and tables by function or thread; as text or as CSV."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tritonize.doctor.cpu.naming import program_name
from tritonize.doctor.cpu.record import CpuRun
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.numbers import AmbiguousNumberError, decimal_mark, parse_number
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.readers.tables import find_tables
from tritonize.doctor.readers.vtune_metrics import COUNTS, LABELS, is_barrier, label_of, run_of

MOST_FUNCTIONS = 12
SMALLEST_FUNCTION = 0.01

_ELAPSED = re.compile(r"Elapsed Time: (?=[\d.,]+s\s*$)", re.MULTILINE)
_SIGNS = re.compile(
    r"^ {0,12}(vtune: |amplxe: |Collection and Platform Info|CPU Time: |Clockticks: )"
    r"|% of Pipeline Slots",
    re.M,
)
_VALUE = re.compile(r"(\d[\d.,' \u00a0\u202f]*?)(?:s|%.*| \(.*)?")
_RULE = re.compile(r"-{2,}(?: +-+)+ *")
_SUBJECTS = ("function", "source function", "function / call stack", "thread", "module")

Rows = list[list[str]]
"""A header, then its rows."""


@dataclass
class _Summary:
    name: str = "the program"
    texts: dict[str, str] = field(default_factory=dict)
    hottest: str | None = None

    def add(self, label: str, text: str) -> None:
        label = label_of(label)
        if label == "application command line":
            self.name = program_name(text)
        elif label in LABELS and (number := _number_text(text)):
            # A label comes again for the other kind of core, or in a later section.
            self.texts.setdefault(label, number)


def recognises(opened: Opened) -> bool:
    text = opened.head_text
    if not any(word in text.lower() for word in ("elapsed time", "cpu time", "clockticks")):
        return "vtune: Executing actions" in text
    if _ELAPSED.search(text) and _SIGNS.search(text):
        return True
    return any(_csv_summaries(text)) or any(_tables(text))


def read(opened: Opened) -> Profile:
    text = opened.text
    try:
        if summaries := list(_text_summaries(opened)):
            profile = Profile("VTune summary", cpu=_runs(summaries, "."))
        elif summaries := list(_csv_summaries(text)):
            profile = Profile("VTune summary, CSV", cpu=_runs(summaries, None))
        else:
            table = next(_tables(text), [])
            if table and not text.endswith("\n") and len(table[-1]) < len(table[0]):
                raise opened.refusal("its last row is cut short.")
            profile = Profile("VTune table", cpu=_table_runs(table) if table else [])
    except AmbiguousNumberError as error:
        raise opened.refusal(str(error)) from None
    if not profile.cpu:
        raise opened.refusal(
            "it holds no figures of VTune's. Write them with `vtune -report summary -r RESULT`."
        )
    return profile


def _text_summaries(opened: Opened) -> Iterator[_Summary]:
    # The first line may be glued to the end of a line of progress.
    parts = _ELAPSED.split(opened.text)[1:]
    for number, part in enumerate(parts, 1):
        summary = _Summary()
        for line in f"Elapsed Time: {part}".split("\n"):
            line = line[:1000].strip()
            label, _, value = line.partition(": ")
            if label == "NUMA":
                label, _, value = line.rpartition(": ")
            if not line.startswith("|"):
                summary.add(label, value)
        tables = (rows for rows in _text_tables(part) if rows[0][0] == "Function")
        summary.hottest = next((rows[1][0] for rows in tables if len(rows) > 1), None)
        is_whole = "Collection and Platform Info" in part or part.endswith("\n")
        if number == len(parts) and not is_whole and "vtune: " in opened.head_text:
            raise opened.refusal("VTune's summary is cut short.")
        if len(summary.texts) > 1:  # The program may print an elapsed time of its own.
            yield summary


def _csv_summaries(text: str) -> Iterator[_Summary]:
    for table in find_tables(text, "Metric Name", lambda cells: "Hierarchy Level" in cells):
        summary, at = _Summary(), table.column("Metric Name") or 0
        for _, cells in table.rows():
            if len(cells) > at + 1:
                summary.add(cells[at], cells[at + 1])
        if summary.texts:
            yield summary


def _runs(summaries: list[_Summary], usual_mark: str | None) -> list[CpuRun]:
    runs = []
    for number, summary in enumerate(summaries, 1):
        # The elapsed time is never grouped, so its mark is the decimal one.
        marks = re.findall("[.,]", summary.texts.get("elapsed time", ""))
        mark = marks[-1] if marks else decimal_mark(summary.texts.values()) or usual_mark
        name = summary.name if len(summaries) == 1 else f"{summary.name} (run {number})"
        runs.append(run_of(name, _numbers(summary.texts, mark)))
        runs[-1].hottest = summary.hottest
    return runs


def _tables(text: str) -> Iterator[Rows]:
    for hint in ("CPU Time", "Clockticks"):
        for table in find_tables(text, hint, _is_header):
            yield [table.header, *(cells for _, cells in table.rows())]
    yield from (rows for rows in _text_tables(text) if _is_header(rows[0]))


def _is_header(cells: list[str]) -> bool:
    labels = [_column_label(cell) for cell in cells]
    return any(label in _SUBJECTS for label in labels) and bool(
        {"cpu time", "clockticks"} & set(labels)
    )


def _text_tables(text: str) -> Iterator[Rows]:
    """Columns are as wide as the dashes under their names."""
    lines = text.split("\n")
    for at, line in enumerate(lines):
        if at and line.startswith("--") and _RULE.fullmatch(line):
            spans = [match.span() for match in re.finditer("-+", line)]
            rows = [lines[at - 1]]
            for place in range(at + 1, len(lines)):
                if not lines[place].strip() or lines[place].startswith(("--", "vtune: ")):
                    break
                rows.append(lines[place])
            yield [[row[start:end].strip() for start, end in spans] for row in rows]


def _column_label(header: str) -> str:
    """Headers nest, as `Back-End Bound:Memory Bound(%)`."""
    return label_of(re.sub(r":Self$", "", header).rpartition(":")[2])


def _table_runs(table: Rows) -> list[CpuRun]:
    header, *rows = table
    labels = [_column_label(cell) for cell in header]
    subject = next(labels.index(label) for label in _SUBJECTS if label in labels)
    columns = {label: labels.index(label) for label in labels if label in LABELS}
    rows = [row for row in rows if len(row) > max(subject, *columns.values())]
    rows = [row for row in rows if not {"Total", "TOTAL"} & {row[0], row[subject]}]
    texts = [{label: _number_text(row[at]) for label, at in columns.items()} for row in rows]
    times = (row.get("cpu time", "") for row in texts)
    # Text reports give times to three places, which alone would not show the mark.
    mark = decimal_mark(text for row in texts for text in row.values())
    if mark is None and any(row[columns.get("cpu time", 0)].endswith("s") for row in rows):
        mark = next((found[-1] for time in times if (found := re.findall("[.,]", time))), None)
    weight = "cpu time" if "cpu time" in columns else "clockticks"
    named: dict[str, list[dict[str, float]]] = defaultdict(list)
    for row, cells in zip(rows, texts, strict=True):
        if weight in (numbers := _numbers(cells, mark)):
            named[row[subject]].append(numbers)
    if not named:
        return []
    parts = {name: _merged(numbers, weight) for name, numbers in named.items()}
    total = _merged(list(parts.values()), weight)
    if labels[subject] == "thread":
        whole = run_of("the program", total)
        whole.loads = [1e6 * each[weight] for numbers in named.values() for each in numbers]
        whole.threads = len(whole.loads)
        whole.loads_are = "thread times" if weight == "cpu time" else "thread cycles"
        return [whole]
    if weight != "cpu time":
        return [run_of("the program", total)]
    # The functions are judged one by one, so the whole keeps only what concerns its threads.
    whole = run_of("the program", {label: total[label] for label in total if _is_time(label)})
    waiting = sum(each[weight] for name, each in parts.items() if is_barrier(name))
    whole.barrier_us = max(whole.barrier_us or 0, 1e6 * waiting) or whole.barrier_us
    runs = [whole]
    for name in sorted(parts, key=lambda name: -parts[name][weight])[:MOST_FUNCTIONS]:
        if parts[name][weight] > SMALLEST_FUNCTION * total[weight] and not is_barrier(name):
            runs.append(run_of(name, parts[name]))
            runs[-1].whole_cpu_us = whole.cpu_us
    return runs


def _is_time(label: str) -> bool:
    return label.endswith((" time", " spinning"))


def _merged(rows: list[dict[str, float]], weight: str) -> dict[str, float]:
    """Times and counts add up. CPI is averaged by instructions, and shares by time."""
    merged = {}
    for label in {label for row in rows for label in row}:
        having = [row for row in rows if label in row]
        by = "instructions retired" if label == "cpi rate" else weight
        if _is_time(label) or label in COUNTS:
            merged[label] = sum(row[label] for row in having)
        elif total := sum(row.get(by, 0) for row in having):
            merged[label] = sum(row[label] * row.get(by, 0) for row in having) / total
    return merged


def _number_text(text: str) -> str:
    match = _VALUE.fullmatch(text.strip()[:200])
    return (
        match[1] if match else text.strip() if re.fullmatch(r"[\d.,]+[eE][+-]?\d\d?", text) else ""
    )


def _numbers(texts: dict[str, str], mark: str | None) -> dict[str, float]:
    values = {label: parse_number(text, mark, label in COUNTS) for label, text in texts.items()}
    return {label: value for label, value in values.items() if value is not None}
