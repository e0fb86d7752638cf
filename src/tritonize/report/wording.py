"""How figures, cases and failures are written, the same in every view."""

import itertools
import re

from tritonize.records.measurement import Case, Measurement

_UNPRINTABLE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Without the characters that steer a terminal, reorder text or are illegal in XML."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def shortened(text: str, width: int) -> str:
    """One line. It loses its middle, since names that differ mostly do so at an end."""
    text = " ".join(printable(text).split())
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}\u2026{text[-((width - 1) // 2) :]}"


def microseconds(time: float) -> str:
    return f"{time:,.{2 if time < 10 else 1}f}"


def factor(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2g}x" if ratio < 0.1 else f"{ratio:,.{2 if ratio < 10 else 1}f}x"


def flop_rate(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"


def settings_of(case: Case) -> list[str]:
    autocast = [f"--autocast {case.autocast}"] if case.autocast else []
    return (
        ["--tf32"] * case.tf32 + autocast + ["--eval"] * case.eval + ["--backward"] * case.backward
    )


def inputs_of(case: Case) -> str:
    return " ".join([*case.inputs, *settings_of(case)])


def brief_inputs(case: Case) -> str:
    """For a label, where equal arguments in a row are stated once."""
    rows = [(text, len(list(same))) for text, same in itertools.groupby(case.inputs)]
    stated = [f"{count} x {text}" if count > 1 else text for text, count in rows]
    return " ".join([*stated, *settings_of(case)])


def absence(record: Measurement | None) -> str | None:
    """In a word or two, why there is no time to show. None if there is one."""
    from tritonize.report.contests import time_of  # late: it brings numpy, and doctor must be quick

    if record is None:
        return "not measured"
    if record.unanswered and record.checked != "correct":
        return "no answer"
    if record.checked == "wrong":
        return "wrong"
    if record.flags:
        return "flagged"
    if time_of(record):
        return None
    return "failed" if record.checked == "unchecked" and record.gap else "not timed"


def reasons(record: Measurement) -> list[str]:
    """All that the record says about why it has no time to believe."""
    gap = list(dict.fromkeys(filter(None, [record.unanswered, record.gap])))
    return gap + [f"{flag.kind}: {flag.detail}" for flag in record.flags]
