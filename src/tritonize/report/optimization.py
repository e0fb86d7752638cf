"""The result of `optimize`, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tritonize.records.optimization import Attempt, Optimization
from tritonize.records.timing import Estimate, Timing
from tritonize.report.wording import byte_size, counted, percent, printable, shortened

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
        yield from ("", timing_table(record.timing), "")
    if routing := record.routing():
        yield Text(printable(routing))
    yield from _mishaps(record)
    if record.torch_ops:
        yield Text(printable(f"Left to PyTorch: {', '.join(record.torch_ops)}"))
    yield from (Text(printable(line)) for line in record.portability())
    if record.output:
        yield Text(f"Wrote {record.output} in {record.seconds:.0f} s.")
    yield Text(printable(record.reason), "bold")
    if record.recommendation == "untimed":
        aim = "time every attempt" if record.attempts else "tune the file and time it"
        yield Text(f"Next: run the same command on a GPU, to {aim}.")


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


def timing_table(timing: Timing) -> Table:
    table = Table(
        box=None,
        pad_edge=False,
        caption=Text(
            f"{timing.gpu}, torch {timing.torch_version}, Triton {timing.triton_version}. "
            f"Cold L2; a large copy moves {timing.copy_gb_per_s:,.0f} GB/s."
        ),
        caption_justify="left",
    )
    table.add_column()
    for title in ("device us", "95% interval", "of copy", "wall us", "memory"):
        table.add_column(title, justify="right")
    for row in timing.contenders:
        if row.device_us is None or row.wall_us is None:
            table.add_row(row.name, "", Text(printable(row.gap or "")))
            continue
        share = f"{row.share_of_copy:.0%}" if (row.share_of_copy or 0) >= 0.005 else "-"
        device, wall = f"{row.device_us.median:,.1f}", f"{row.wall_us.median:,.1f}"
        table.add_row(
            row.name, device, _interval(row.device_us), share, wall, byte_size(row.peak_bytes or 0)
        )
    return table


def _interval(time: Estimate) -> str:
    return f"{time.low:,.1f} to {time.high:,.1f}"
