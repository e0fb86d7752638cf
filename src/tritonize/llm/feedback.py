"""Tell a model what became of its kernel, and keep local paths out of what it is told."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from tritonize.records.diagnosis import Finding
from tritonize.records.measurement import Measurement
from tritonize.records.verdict import Verdict

_LONGEST_DETAIL = 2400
_MOST_ITEMS = 3
_ABSOLUTE = re.compile(r"(?<![\w.)\]/])(?:/[\w.+@~=-]+){2,}")


def of_verdict(verdict: Verdict) -> str:
    """The compiler's error, or the smallest failing input and what is known of the cause."""
    lines = []
    for failure in verdict.failures[:_MOST_ITEMS]:
        lines.append(f"It failed the check ({failure.check}): {clipped(failure.detail)}")
        parts = {
            "The smallest input that shows it": failure.trial,
            "Where": failure.pattern,
            "Likely cause": failure.cause,
        }
        lines += [f"{label}: {clipped(text)}" for label, text in parts.items() if text]
    return "\n".join(lines)


def of_timing(verdict: Verdict, ours: Measurement, findings: Sequence[Finding]) -> str:
    lines = [f"It is correct, and takes {timed(ours)}."]
    assert ours.device_us and ours.wall_us
    if ours.wall_us.median > 1.1 * ours.device_us.median:
        lines.append(f"A call takes {ours.wall_us.median:,.1f} us with its launch overhead.")
    if findings:
        lines.append("An analysis of the compiled kernels and their addresses found:")
    for finding in findings[:_MOST_ITEMS]:
        place = f"{finding.subject}, {finding.location}" if finding.location else finding.subject
        lines.append(f"- {finding.rule} ({place}): {finding.evidence} {finding.advice}")
    lines += [f"It raised on an input: {clipped(str(x))}" for x in verdict.limits[:_MOST_ITEMS]]
    return "\n".join(lines)


def timed(record: Measurement) -> str:
    assert record.device_us
    share = f", {record.share_of_bound:.0%} of the roofline" if record.share_of_bound else ""
    return f"{record.device_us.median:,.1f} us{share}"


def clipped(text: str, most: int = _LONGEST_DETAIL) -> str:
    """A compiler says where at the start, and what at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def without_paths(text: str, names: Mapping[str, str] | None = None) -> str:
    """Each path of this machine as its last part. `names` has what to say for particular ones."""
    for path, name in sorted((names or {}).items(), key=lambda pair: -len(pair[0])):
        text = text.replace(path, name)
    # These may hold spaces and the like, which no pattern could tell from the words around.
    folders = {os.getcwd(), os.path.expanduser("~"), sys.prefix, sys.base_prefix}
    for folder in sorted(folders, key=len, reverse=True):
        if folder.count("/") > 1:
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", "/tmp/folder", text)
    return _ABSOLUTE.sub(_last_part, text)


def _last_part(path: re.Match[str]) -> str:
    """`a /b/c` may be a division, so it must begin as a path here does."""
    _, first, second, *_ = path[0].split("/")
    is_path = first in ("tmp", "home", "Users") or os.path.exists(f"/{first}/{second}")
    return path[0].rpartition("/")[2] if is_path else path[0]
