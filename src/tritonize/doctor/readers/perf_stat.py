"""`perf stat`: plain, `-x` or `-j`, with any number of runs in one file."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tritonize.doctor.cpu.naming import program_name
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers import perf_lines
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.readers.perf_events import Metrics, is_known, run_of
from tritonize.doctor.readers.perf_lines import Count

_STYLES = {
    "perf stat, JSON": perf_lines.json_count,
    "perf stat": perf_lines.plain_count,
    "perf stat, CSV": perf_lines.csv_count,
}
_TITLE = "Performance counter stats for "
_SECONDS = re.compile(r"([\d.,]+)\s+(?:\+-\s+[\d.,]+\s+)?seconds (time elapsed|user|sys)\b.*")
_CORE = re.compile(r"\((cpu_\w+)\)|\b(cpu_(?:core|atom))/")
_HINT = re.compile(r"clock|cycles|instructions|branch|cache|faults|LLC|topdown|fp_arith|switches")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class _Block:
    name: str | None = None
    counts: list[Count] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    core: str = ""


def recognises(opened: Opened) -> bool:
    text = opened.head_text
    return _TITLE in text.replace("\u00a0", " ") or _style(text) is not None


def read(opened: Opened) -> Profile:
    style = _style(opened.head_text) or "perf stat"
    blocks = [_Block()]
    for line in _lines(opened.text):
        block = blocks[-1]
        if _TITLE in line:
            blocks.append(_Block(_name(line.partition(_TITLE)[2])))
        elif line.startswith("# started on"):
            blocks.append(_Block())
        elif match := _SECONDS.fullmatch(line):
            block.seconds[match[2]] = perf_lines.decimal(match[1]) or 0.0
        else:
            found = _count(line)
            # A run's counts come before its times. Any program may print `12 cycles` elsewhere.
            inside = block.name and not block.seconds
            untitled = block.counts and not block.seconds
            if found and (inside or _is_sure(*found) or (untitled and found[0] == style)):
                if block.seconds:
                    blocks.append(block := _Block())
                block.counts.append(found[1])
            _add_metric(block, line)
    _refuse_if_cut(opened, blocks, style)
    blocks = [
        part
        for block in blocks
        for part in _repeats(block)
        if part.name or any(map(is_known, part.counts))
    ]
    if not blocks:
        raise opened.refusal("it holds no counts of `perf stat`.")
    profile = Profile(style)
    names = [block.name or "the program" for block in blocks]
    repeated = {name for name, times in Counter(names).items() if times > 1}
    for number, (name, block) in enumerate(zip(names, blocks, strict=True), 1):
        name = f"{name} (run {number})" if name in repeated else name
        wall_us = 1e6 * block.seconds.get("time elapsed", 0) or None
        run = run_of(name, block.counts, block.metrics, wall_us)
        if run.cpu_us is None and "user" in block.seconds:
            run.cpu_us = 1e6 * (block.seconds["user"] + block.seconds.get("sys", 0)) or None
        profile.cpu.append(run)
    return profile


def _lines(text: str) -> Iterator[str]:
    for line in _COLOURS.sub("", text).replace("\u00a0", " ").splitlines():
        # Tabs may be the delimiters of empty cells.
        line = line[: perf_lines.LONGEST_LINE].strip(" \ufeff")
        if line.strip():
            yield line if line.count("\t") >= 4 else line.strip()


def _count(line: str) -> tuple[str, Count] | None:
    return next(((name, count) for name, parse in _STYLES.items() if (count := parse(line))), None)


def _style(text: str) -> str | None:
    counts = filter(None, (_count(line) for line in _lines(text) if _HINT.search(line)))
    return next((name for name, count in counts if is_known(count) and _is_sure(name, count)), None)


def _is_sure(style: str, count: Count) -> bool:
    marked = count.time is not None or count.value is None or re.search("[-/]", count.event)
    return style != "perf stat" or bool(marked)


def _name(title: str) -> str:
    if title.startswith("'") and not title.startswith(("'system wide'", "'CPU(s)")):
        return program_name(re.sub(r"'( \(\d+ runs\))?:[\s,;]*$", "", title[1:]))
    return "the system" if title.startswith("'") else "the program"


def _add_metric(block: _Block, line: str) -> None:
    if core := _CORE.search(line):
        block.core = core[1] or core[2]
    if metric := perf_lines.top_down(line):
        # Some versions list both kinds of core under the first one's heading.
        block.metrics.setdefault(block.core, {}).setdefault(*metric)


def _repeats(block: _Block) -> Iterator[_Block]:
    """Runs that were appended with nothing between them start with the same events again."""
    keys = [(count.event, count.where) for count in block.counts]
    times = [count.time for count in block.counts]
    if block.name or not keys:
        yield block
        return
    starts = [0]
    for at in range(1, len(keys)):
        if times[at] is None:
            again = times[0] is None and keys[at : at + 2] == keys[:2]
        else:
            again = (times[at] or 0) < (times[at - 1] or 0)
        if again:
            starts.append(at)
    if len(starts) == 1:
        yield block
        return
    for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
        yield _Block(counts=block.counts[start:end])


def _refuse_if_cut(opened: Opened, blocks: list[_Block], style: str) -> None:
    for block in blocks:
        in_intervals = any(count.time is not None for count in block.counts)
        if block.name and "time elapsed" not in block.seconds and not in_intervals:
            raise opened.refusal(
                "a run of `perf stat` is cut short: it has no line `seconds time elapsed`."
            )
    last = opened.text.rpartition("\n")[2].strip()
    is_json = style == "perf stat, JSON" and last.startswith("{") and not last.endswith("}")
    is_csv = style == "perf stat, CSV" and re.match(r"<|[\d.]+(,|;|$)", last)
    if is_json or (is_csv and not perf_lines.csv_count(last[: perf_lines.LONGEST_LINE])):
        raise opened.refusal("its last line of `perf stat` is cut short.")
