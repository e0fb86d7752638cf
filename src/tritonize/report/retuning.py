"""The result of `tune`, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted
from tritonize.records.retuning import Config, Retuning
from tritonize.report.columns import Columns
from tritonize.report.wording import microseconds


def retuning_report(record: Retuning) -> Iterator[RenderableType]:
    table = Columns("extents", ["default us", "before us", "now us"])
    for kernel in dict.fromkeys(entry.kernel for entry in record.entries):
        table.add(kernel, style="bold")
        for entry in (entry for entry in record.entries if entry.kernel == kernel):
            for k, size in enumerate(entry.sizes):
                times = (size.default_us, size.before_us, size.device_us)
                table.add(
                    f"  {' x '.join(map(str, size.extents))} {size.label}".rstrip(),
                    *(microseconds(time) if time else "-" for time in times),
                    remark="the same" if k else f"{entry.action}: {_settings(entry.config)}",
                )
    yield table
    versions = f"torch {record.torch_version}, Triton {record.triton_version}"
    yield from (Text(f"{record.gpu}, {versions}. Each kernel alone, from a cold L2.", "dim"), "")
    yield from map(Text, record.notes)
    for entry in (entry for entry in record.entries if entry.rejected):
        some = f"{entry.kernel}: {counted(len(entry.rejected), 'configuration')}"
        first = f"such as {_settings(entry.rejected[0])}"
        if entry.sizes[0].label:  # Only attention is also tried in other calls than those timed.
            yield Text(f"{some} did not fit every call, or gave other results, {first}.", "yellow")
        else:
            advice = "Try the file with `tritonize check`."
            yield Text(f"{some} gave other results, {first}. {advice}", "yellow")
    actions = [entry.action for entry in record.entries]
    counts = ", ".join(f"{actions.count(action)} {action}" for action in dict.fromkeys(actions))
    done = f"Updated {record.file}" if record.written else f"Left {record.file} as it was"
    yield Text(f"{done}, in {record.seconds:.0f} s: {counts or 'nothing to tune'}.", "bold")


def _settings(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items()) or "the plan's default"
