"""The result of `optimize`, on one screen."""

import re
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted, percent
from tritonize.records.optimization import Attempt, Optimization
from tritonize.records.timing import EAGER, Timing
from tritonize.report.columns import Hanging
from tritonize.report.times import time_cells, times_table, versus
from tritonize.report.wording import printable, shortened

_LONGEST = 140


def optimization_report(record: Optimization) -> Iterator[RenderableType]:
    if record.attempts or record.llm:
        yield from _attempts(record)
        yield ""
        if record.verdict != "correct":
            yield Text("Nothing passed the check, so no file was written.", "bold red")
            return
    if record.verdict != "correct":
        yield Text(f"{record.verdict.capitalize()}: no file was written.", "bold red")
        yield from (Text(f"- {failure.check}: {failure}") for failure in record.failures)
        yield from _mishaps(record)
        if record.verdict == "wrong" and record.generator in ("compiler", "library"):
            yield Text(
                "The fault is in the code that tritonize wrote, which is not kept. Keep PyTorch "
                "here, or optimize the parts of this code one by one."
            )
        return
    yield Text.assemble(("Correct. ", "bold green"), record.checked().summary())
    if record.backward:
        yield Text("It has a backward pass." + " Times are of both passes together." * record.timed)
        yield from (Text(note) for note in record.method.notes if "gradients" in note)
    if record.choice:
        yield Text(printable(record.choice))
    if record.generator in ("llm", "user"):
        yield from (Text(f"Limit: {shortened(str(x), _LONGEST)}") for x in record.limits)
    if record.timing:
        yield from ("", *_timing(record.timing), "")
    if routing := record.routing():
        yield Text(printable(routing))
    yield from _mishaps(record)
    if record.timing and not record.kernels:
        yield Text("The file holds no Triton kernel: it only calls PyTorch.")
    if record.torch_ops:
        yield Text(printable(f"Left to PyTorch: {', '.join(record.torch_ops)}"))
    yield from (Text(printable(line)) for line in record.portability())
    if record.output:
        yield Text(printable(f"Wrote {record.output} in {record.seconds:.0f} s."))
    advice, *grounds = re.split(r"(?<=\.) ", printable(record.reason))
    yield from (Text(advice, "bold"), *map(Text, grounds))
    yield from _next_step(record)


def _mishaps(record: Optimization) -> Iterator[Text]:
    return (Text(shortened(line, 2 * _LONGEST), "yellow") for line in record.mishaps())


def _attempts(record: Optimization) -> Iterator[Text]:
    labels = [shortened(attempt.label, 32) for attempt in record.attempts]
    for label, attempt in zip(labels, record.attempts, strict=True):
        style = "green" if attempt.verdict == "correct" else "red"
        tokens = attempt.input_tokens + attempt.output_tokens
        yield Text.assemble(
            f"{'*' if attempt.chosen else ' '} {label:{max(map(len, labels))}}  ",
            (f"{attempt.verdict:8}", style),
            f"  {_remark(attempt)}".rstrip(),
            (f"  ({counted(tokens, 'token')})" * bool(tokens), "dim"),
        )
    if run := record.llm:
        about = "about " * run.estimated
        yield Text(
            printable(
                f"{run.model}: {counted(run.rounds, 'round')}, {about}{run.input_tokens:,} tokens "
                f"in and {run.output_tokens:,} out. {run.detail}"
            ),
            "yellow" if run.stopped in ("provider", "interrupted", "tokens") else "",
        )
        if run.transcript and run.rounds:
            resumed = f" {run.resumed} of the replies came from it." * bool(run.resumed)
            yield Text(printable(f"The transcript is {run.transcript}.{resumed}"))
    if record.sandbox:
        yield Text(printable(record.sandbox.note), "" if record.sandbox.active else "yellow")


def _remark(attempt: Attempt) -> str:
    if attempt.verdict != "correct":
        return shortened(attempt.detail, _LONGEST)
    if attempt.device_us is None:
        return "not timed"
    share = attempt.share_of_bound
    return (
        f"{attempt.device_us.median:,.1f} us"
        + (f", {percent(share)} of the roofline" if share else "")
        + f"; doctor: {', '.join(attempt.findings)}" * bool(attempt.findings)
    )


def _timing(timing: Timing) -> Iterator[RenderableType]:
    rows = timing.contenders
    bounded = any(row.share_of_bound for row in rows)
    table = times_table(share="of bound" if bounded else "of copy")
    eager = next((row.device_us for row in rows if row.name == EAGER), None)
    for row in rows:
        if row.device_us is None or row.wall_us is None:
            table.add(row.name, "not timed", style="red", remark=printable(row.gap or ""))
            continue
        cells = time_cells(
            row.device_us,
            "" if row.name == EAGER else versus(row.device_us, eager),
            row.share_of_bound if bounded else row.share_of_copy,
            row.wall_us,
            row.peak_bytes,
            row.first_call_seconds,
        )
        table.add(row.name, *cells)
    yield table
    yield from (Text(printable(note), "yellow") for note in timing.notes)
    setting = (
        f"{timing.gpu}, torch {timing.torch_version}, Triton {timing.triton_version}. "
        f"Cold L2; a large copy moves {timing.copy_gb_per_s:,.0f} GB/s."
    )
    yield Hanging("", Text(printable(setting), "dim"))


def _next_step(record: Optimization) -> Iterator[Text]:
    module = Path(record.output or "").stem
    if record.recommendation == "untimed":
        aim = "time every attempt" if record.attempts else "tune the file and time it"
        yield Text(f"Next: run the same command on a GPU, to {aim}.")
    elif record.recommendation == "use" and module.isidentifier():
        yield Text(f"Next: use it in place of the reference: from {module} import {record.name}")
