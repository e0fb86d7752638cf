"""How a diagnosis is written, the same on the terminal and on the page."""

import os
import re
from collections.abc import Sequence

from tritonize.records.diagnosis import Change, Diagnosis, Finding, KernelSummary, Unmeasured
from tritonize.records.figures import counted, duration, percent
from tritonize.report.wording import shortened

_NOT_THE_PROGRAMS = ("start-up", "profiler overhead")
_LEAST_JUDGED_US = 5000
_LONGEST_NAME = 4000
_CLUTTER = re.compile(
    r"^void |^(?:std::)?enable_if<.*?>::type |\(anonymous namespace\)::|<unnamed>::"
    r"|::operator ?\(\)(?:\(\))?(?: const)?"
    r"|(?:::)?\{lambda[^{}]*\}|(?:::)?\[lambda[^\[\]]*\]"
)
_SIGNATURE = re.compile(r"void |(?:\(anonymous namespace\)|<unnamed>|[\w:])+(?:<.*>|\(.*\)$)")
_NAMESPACE = re.compile(r"\b\w+::")
_PLAIN_ARGUMENTS = re.compile(
    r"(?:, |(?<=<))(?:-?\d+\w*|true|false|bool|int|long|float|double|unsigned \w+|[aA]rray<[^<>]*>)"
    r" ?(?=[,>])"
)
_CASTS_AND_ARGUMENTS = re.compile(r"\([^()]*\)")


def brief_name(name: str, width: int) -> str:
    """A C++ name loses its arguments; if long, its namespaces and innermost templates too.

    Named template arguments stay longest: there PyTorch's kernels say what they compute.
    """
    name = shortened(name, _LONGEST_NAME)
    if not _SIGNATURE.match(name):
        return shortened(name, width)
    name, removed = _CLUTTER.sub("", name.replace("> >", ">>")), 1
    while removed:
        name, removed = _CASTS_AND_ARGUMENTS.subn("", name)
    if len(name) > width:
        name = _NAMESPACE.sub("", name)
    if len(name) > width and _to_depth(name, 1) != name:
        name = _PLAIN_ARGUMENTS.sub("", name).replace("<, ", "<").replace("<>", "")
    for depth in (3, 2, 1):
        if len(name) > width:
            name = _to_depth(name, depth)
    return name if len(name) <= width else f"{name[: width - 1]}\u2026"


def _to_depth(name: str, limit: int) -> str:
    kept, depth = [], 0
    for letter in name:
        depth += letter == "<"
        if depth <= limit:
            kept.append(letter)
        depth -= letter == ">"
    return "".join(kept)


def kernel_time(kernel: KernelSummary) -> str:
    return "~" * (kernel.estimated and kernel.time_us is not None) + duration(kernel.time_us)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def unexplained_idling(found: Diagnosis) -> float:
    """The largest share of a timeline without kernels, if that is most of it."""
    shares = [0.0]
    for timeline in found.timelines:
        parts = timeline.breakdown_us
        judged = timeline.wall_us - sum(parts.get(name, 0.0) for name in _NOT_THE_PROGRAMS)
        if timeline.gpu_busy_us and judged > _LEAST_JUDGED_US:
            shares.append(1 - parts.get("kernels", 0.0) / judged)
    return max(shares) if max(shares) > 0.5 else 0.0


def headline(found: Diagnosis) -> str:
    if found.findings:
        return f"{counted(len(found.findings), 'thing')} worth fixing"
    if idling := unexplained_idling(found):
        return f"No rule applies, but the GPU runs no kernel for {percent(idling)} of the time"
    return "Nothing worth fixing" + " in what was measured" * bool(found.not_measured)


def saving(finding: Finding) -> str:
    """Empty where the profile has no times."""
    share = "" if finding.saving_share is None else percent(finding.saving_share)
    if finding.saving_us is None:
        return share and f"could save {share}"
    return f"could save {duration(finding.saving_us)}" + (share and f" ({share})")


def advice_of(finding: Finding) -> tuple[str, str]:
    """The words, and the command that follows them where a problem file was written."""
    words, _, command = finding.advice.rpartition("\n")
    return (words, command) if words and finding.problem_file else (finding.advice, "")


def listed(names: Sequence[str], limit: int, width: int = 40) -> str:
    more = f" and {len(names) - limit:,} more" * (len(names) > limit)
    return ", ".join(brief_name(name, width) for name in names[:limit]) + more


def gaps_of(found: Diagnosis) -> list[Unmeasured]:
    """What was not measured, once for each set of rules and its command."""
    subjects: dict[tuple[tuple[str, ...], str], dict[str, None]] = {}
    for gap in found.not_measured:
        subjects.setdefault((tuple(gap.rules), gap.command), {}).update(dict.fromkeys(gap.subjects))
    return [
        Unmeasured(rules=list(rules), subjects=list(names), command=command)
        for (rules, command), names in subjects.items()
    ]


def slowest_first(found: Diagnosis) -> list[KernelSummary]:
    return sorted(found.kernels, key=lambda kernel: -(kernel.time_us or 0))


def verdict(change: Change) -> str:
    return "not measured" if change.state == "unknown" else change.state


def movement(change: Change) -> str:
    """Its times in words, or nothing where it has none."""
    before, after = change.before_us, change.after_us
    per = f" a {change.per}" if change.per else ""
    if before is None or after is None:
        if before is None and after is None:
            return ""
        cost = duration(after if before is None else before) + per
        if change.kind == "finding":
            return f"{'costs' if before is None else 'cost'} {cost}"
        return f"{'takes' if before is None else 'took'} {cost}"
    times = f"{duration(before)} to {duration(after)}{per}"
    if before <= 0 or change.state == "same":
        return times
    return f"{times} ({'-' if after < before else '+'}{percent(abs(after / before - 1))})"


def file_name(file: str, width: int = 48) -> str:
    """A long path loses its folders."""
    return shortened(file if len(file) <= width else os.path.basename(file), width)
