"""The result of `optimize`, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tritonize.records.optimization import Optimization
from tritonize.records.timing import Estimate, Timing
from tritonize.report.wording import byte_size


def optimization_report(record: Optimization) -> Iterator[RenderableType]:
    if record.verdict != "correct":
        yield Text(f"{record.verdict.capitalize()}: no file was written.", "bold red")
        yield from (Text(f"- {failure.check}: {failure}") for failure in record.failures)
        return
    yield Text.assemble(("Correct. ", "bold green"), record.checked().summary())
    if record.timing:
        yield from ("", timing_table(record.timing), "")
    if record.torch_ops:
        yield Text(f"Left to PyTorch: {', '.join(record.torch_ops)}")
    yield from map(Text, record.portability())
    if record.output:
        yield Text(f"Wrote {record.output} in {record.seconds:.0f} s.")
    yield Text(record.reason, "bold")
    if record.recommendation == "untimed":
        yield Text("Next: run the same command on a GPU, to tune the file and time it.")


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
            table.add_row(row.name, "", Text(row.gap or ""))
            continue
        share = f"{row.share_of_copy:.0%}" if (row.share_of_copy or 0) >= 0.005 else "-"
        device, wall = f"{row.device_us.median:,.1f}", f"{row.wall_us.median:,.1f}"
        table.add_row(
            row.name, device, _interval(row.device_us), share, wall, byte_size(row.peak_bytes or 0)
        )
    return table


def _interval(time: Estimate) -> str:
    return f"{time.low:,.1f} to {time.high:,.1f}"
