"""One line of `perf stat`, in any of its three styles and in any locale."""

import re
from dataclasses import dataclass

from tritonize.doctor.readers.numbers import parse_number
from tritonize.doctor.readers.tables import split_row

LONGEST_LINE = 1000


@dataclass(frozen=True)
class Count:
    event: str
    value: float | None
    """None where perf did not count it."""
    unit: str = ""
    where: str = ""
    """A CPU, a core, a socket or a thread."""
    time: float | None = None
    """The end of its interval, in seconds."""
    running: float = 1.0
    """The share of the time for which it was counted. perf has scaled the value up."""
    cpus_used: float | None = None
    unsupported: bool = False


_ABSENT = r"<not (?:supported|counted)>"
_NUMBER = r"\d[\d.,'\u2019\u202f\ufffd]*(?: \d{3}(?!\d)[\d.,]*)*"
_GROUP = r"(?:S\d+(?:-[A-Z]+\d+)*|N\d+)"
_UNIT = r"(?:msec|ns|us|Joules|MiB|MB|Bytes)"
_EVENT = r"[A-Za-z][\w.:/=,@-]*"
_PLAIN = re.compile(
    rf"(?:(?P<time>\d+\.\d{{9}})\s+)?"
    rf"(?:(?P<group>{_GROUP})\s+\d+\s+|(?P<where>CPU\d+|\S.{{0,31}}?-\d+)\s+)?"
    rf"(?P<value>{_ABSENT}|{_NUMBER})\s+(?:(?P<unit>{_UNIT})\s+)?(?P<event>{_EVENT})"
    r"(?P<old> \(msec\))?(?P<rest>\s*(?:[#(\[].*)?|\s{2,}.*| \S+\s+#.*)"
)
_RUNNING = re.compile(r"[(\[] ?(\d+[.,]\d+)%[)\]]\s*$")
_PAIR = re.compile(r'"([\w -]+)"\s*:\s*(?:"([^"]*)"|(-?\d+(?:[.,]\d+)?))')
_TOP_DOWN = re.compile(r"(?<![\d.,])(-?\d{1,3}(?:[.,]\d+)?) +%\s+(?:tma_)?([a-z_0-9]+)")
_DECIMAL = re.compile(r"\d+(?:[.,]\d+)?(?:[eE][+-]?\d{1,2})?")
# A spreadsheet may have grouped its digits.
_CELL = re.compile(rf"{_NUMBER}(?:[eE][+-]?\d{{1,2}})?")
_DELIMITERS = ";\t|,"


def plain_count(line: str) -> Count | None:
    match = _PLAIN.fullmatch(line)
    if not match or match["event"] == "seconds":
        return None
    unit = "msec" if match["old"] else match["unit"] or ""
    running = _RUNNING.search(match["rest"])
    return Count(
        match["event"],
        parse_number(match["value"], whole=True),
        unit,
        match["group"] or match["where"] or "",
        decimal(match["time"]),
        _share(running and running[1]),
        unsupported="supported" in match["value"],
    )


def json_count(line: str) -> Count | None:
    """Not with a JSON parser: a decimal comma makes perf's JSON invalid."""
    fields = _json_fields(line)
    if "counter-value" not in fields or "event" not in fields:
        return None
    places = (fields.get(key) for key in ("thread", "core", "die", "socket", "node"))
    used = "CPUs" in fields.get("metric-unit", "")
    return Count(
        fields["event"],
        decimal(fields["counter-value"]),
        fields.get("unit", ""),
        f"CPU{fields['cpu']}" if "cpu" in fields else next(filter(None, places), ""),
        decimal(fields.get("interval") or fields.get("timestamp")),
        _share(fields.get("pcnt-running")),
        decimal(fields.get("metric-value")) if used else None,
        "supported" in fields["counter-value"],
    )


def csv_count(line: str) -> Count | None:
    """[time] [where [CPUs]] value, unit, event [variance], ns, share, metric, its unit."""
    cells, delimiter = _cells(line)
    for at in range(2, min(len(cells) - 2, 8)):
        value, unit, event = cells[at - 2 : at + 1]
        is_value = _CELL.fullmatch(value) or re.fullmatch(_ABSENT, value)
        if is_value and re.fullmatch(f"{_UNIT}?", unit) and re.fullmatch(_EVENT, event):
            break
    else:
        return None
    head, tail = cells[: at - 1], cells[at + 1 :]
    variance = next((at for at, cell in enumerate(tail[:3]) if cell.endswith("%")), -1)
    tail = tail[variance + 1 :]
    while tail and not _CELL.fullmatch(tail[0]):  # A cgroup, or more of a raw event's name.
        tail = tail[1:]
    if len(tail) < 2:
        return None
    # With `-x,` a decimal comma splits the share and scaled values in two, and cuts metrics short.
    split = delimiter == "," and bool(re.fullmatch(r"\d+,\d\d", ",".join(tail[1:3])))
    split = split and not any("." in cell for cell in tail) and len(tail) >= 5
    if split and unit and len(head) > 1 and head[-2].isdigit() and len(head[-1]) == 2:
        head[-2:] = [f"{head[-2]}.{head[-1]}"]
    value, time = head.pop(), None
    if head and _DECIMAL.fullmatch(head[0]):
        time = decimal(head.pop(0))
    if head[:1] == ["summary"]:
        head.pop(0)
    used = not split and len(tail) > 3 and "CPUs" in tail[3]
    return Count(
        event,
        parse_number(value, whole=True),
        unit,
        head[0] if head else "",
        time,
        _share(".".join(tail[1:3]) if split else tail[1]),
        decimal(tail[2]) if used else None,
        "supported" in value,
    )


def top_down(line: str) -> tuple[str, float] | None:
    """A metric that perf has worked out, such as `53.4 %  tma_backend_bound`."""
    if "%" not in line:
        return None
    if line.startswith("{"):
        fields = _json_fields(line)
        line = f"{fields.get('metric-value')} {fields.get('metric-unit')}"
    elif "#" not in line:
        line = " ".join([cell for cell in _cells(line)[0] if cell][-2:])
    match = _TOP_DOWN.search(line)
    share = match and decimal(match[1])
    return (match[2], share / 100) if match and share is not None and share <= 100 else None


def decimal(text: str | None) -> float | None:
    """A number that perf never groups, so that its one mark is the decimal one."""
    if not text or len(text) > 40 or not _DECIMAL.fullmatch(text):
        return None
    return float(text.replace(",", "."))


def _share(percent: str | None) -> float:
    value = decimal(percent)
    return 1.0 if value is None else min(value / 100, 1.0)


def _json_fields(line: str) -> dict[str, str]:
    return {key: text or number for key, text, number in _PAIR.findall(line)}


def _cells(line: str) -> tuple[list[str], str]:
    delimiter = next((mark for mark in _DELIMITERS if line.count(mark) >= 4), ",")
    return split_row(line, delimiter), delimiter
