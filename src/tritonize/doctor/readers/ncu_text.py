"""What Nsight Compute prints without `--csv`: details or raw, each launch or a summary."""

import re

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers import ncu_csv
from tritonize.doctor.readers.ncu_pages import LABELS, Launch, kernels_of, metric_named
from tritonize.doctor.readers.opening import Opened

_SHAPE = r"\(\d+, \d+, \d+\)"
_KERNEL = re.compile(
    rf"(?: (?P<grid>{_SHAPE})x(?P<block>{_SHAPE})|, \d{{4}}-\w+-\d+ [\d:]+)?"
    r"(?:, Block Size (?P<threads>\d+), Grid Size (?P<blocks>\d+))?"
    r"(?=, (?:Context \d+, Stream|(?:Device \d+, (?:CC [\d.]+, )?)?(?:Invocations \d|\d+ invoc)))"
)
_CAPABILITY = re.compile(r"Device \d+, CC ([\d.]+)$|Device \d+, CC ([\d.]+),")
_INVOCATIONS = re.compile(r"Invocations ([\d.,]+)|(\d+) invocations")
_PROCESS = re.compile(r"\[\d+\] (\S+)@\S+")
_RULE = re.compile(r"-{4,}(?: +-{4,})+")
_REMARK = re.compile(r"(OPT|WRN|INF|ERR)\s")
_LABEL = "|".join(map(re.escape, sorted(LABELS, key=len, reverse=True)))
_ROW = re.compile(
    rf"(?P<label>{_LABEL}|[\w.]+|[^()]+(?:\(\w+\)[^()]*)? \([\w.]+\))\s+"
    r"(?:(?P<unit>[%A-Za-z\u00b5][\w/%]*)\s+)?(?P<values>[0-9][^A-Za-z]*(?:[eE][+-]?[0-9]+)?)"
)
_LONGEST_ROW = 400


def recognises(opened: Opened) -> bool:
    text = opened.head_text
    # ncu's banners alone are its output too, and get a message that says what is missing.
    return bool(_KERNEL.search(text) or re.search(r"^==PROF== ", text, re.MULTILINE))


def read(opened: Opened) -> Profile:
    launches: list[Launch] = []
    process = capability = ""
    in_remark = in_table = is_open = False
    last_column = last_row = 0
    for number, whole in enumerate(opened.text.split("\n"), 1):
        line = whole.strip()
        if not line or line.startswith("=="):
            in_remark = False
        elif match := _PROCESS.fullmatch(line):
            process = match[1]
        elif match := _CAPABILITY.match(line):
            capability = match[1] or match[2]
        elif "," in line and (match := _KERNEL.search(line)):
            launches.append(_launch(line, match, number, process, capability))
            in_remark = in_table = is_open = False
        elif not launches:
            continue
        elif line.startswith("Section: "):
            launches[-1].sections.add(line.removeprefix("Section: "))
            in_remark = in_table = is_open = False
        elif _RULE.fullmatch(line):
            # Three columns or more are a table's; two part one remark from the next.
            in_remark, in_table, is_open = False, line.count(" ") > 1, False
            last_column = whole.rstrip().rfind(" ") + 1
        elif in_remark or _REMARK.match(line):
            launches[-1].remarks.append(line)
            in_remark, in_table = True, False
        elif len(line) <= _LONGEST_ROW and (match := _ROW.fullmatch(line)):
            _add(launches[-1], match, whole[last_column:], number)
            is_open, last_row = in_table and bool(launches[-1].sections), number
    if not launches:
        return _without_results(opened)
    if is_open or last_row < launches[-1].line:
        start = launches[-1].line
        raise opened.refusal(f"the results from line {start} on are cut short, or have no metrics.")
    summary = ", summary" if any(launch.invocations for launch in launches) else ""
    return Profile(f"Nsight Compute text{summary}", kernels=kernels_of(opened, launches))


def _launch(line: str, match: re.Match[str], number: int, process: str, device: str) -> Launch:
    rest = line[match.end() :]
    capability, invocations = _CAPABILITY.search(rest), _INVOCATIONS.search(rest)
    return Launch(
        line[: match.start()],
        number,
        process,
        capability=(capability[1] or capability[2]) if capability else device,
        grid=match["grid"] or match["blocks"] or "",
        block=match["block"] or match["threads"] or "",
        invocations=(invocations[1] or invocations[2]) if invocations else "",
    )


def _add(launch: Launch, row: re.Match[str], last_column: str, number: int) -> None:
    unit, value = row["unit"] or "", row["values"]
    if launch.invocations:
        # Minimum, maximum and average. Only the rule above shows where spaced digits part.
        values = [part for part in re.split("[ \t]+", value) if part]
        value = values[-1] if len(values) in (1, 3) else last_column.strip()
    launch.add(metric_named(row["label"], unit), unit, value, number)


def _without_results(opened: Opened) -> Profile:
    if "ERR_NVGPUCTRPERM" in opened.text:
        raise opened.refusal(
            "ncu was not allowed to read the GPU's counters, so it holds no results. "
            "`tritonize env` says how to allow it."
        )
    # A long run prints so many banners that its table starts past the head of the file.
    return ncu_csv.read(opened)
