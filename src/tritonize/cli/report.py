"""`tritonize report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tritonize.cli import options
from tritonize.errors import InputError

if TYPE_CHECKING:
    from tritonize.records.measurement import Measurement


def report(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULTS", help="Results files, or folders that `suite` wrote."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PAGE.html", help="The page to write.")
    ] = None,
    table: options.Csv = None,
    as_json: options.Json = False,
) -> None:
    """Summarise stored results, and draw them as one HTML file that works offline."""
    from rich.text import Text

    from tritonize.cli.output import show
    from tritonize.records.store import located
    from tritonize.report.saving import require_apart, require_replaceable, save
    from tritonize.report.summary import Reported, summarize, summary_report
    from tritonize.report.table import write_csv

    written = [path for path in (output, table) if path]
    for path in written:
        require_replaceable(path, [located(source) for source in results])
    require_apart(output, table)
    every, records, warnings = stored(results)
    if output:
        from tritonize.report.page import render_page

        save(output, render_page(records))
    if table:
        write_csv(table, every)
    outcome = Reported(
        **dict(summarize(records)),
        measurements=len(every),
        output=str(output) if output else None,
        csv=str(table) if table else None,
        warnings=warnings,
    )
    last = f"Wrote {' and '.join(map(str, written))}." if written else "-o PAGE.html draws a page."
    show(outcome, [*summary_report(outcome), Text(last)], as_json)


def stored(paths: Sequence[Path]) -> tuple[list["Measurement"], list["Measurement"], list[str]]:
    """Every record, those that still apply, and the warnings, of which a few go to stderr."""
    from tritonize.records.store import read
    from tritonize.report.contests import without_former_inputs

    warnings: list[str] = []
    files = [read([path], warnings.append) for path in paths]
    records = [record for file in files for record in file]
    more = [f"and {len(warnings) - 10:,} more like these."] * (len(warnings) > 10)
    for warning in warnings[:10] + more:
        print(f"Warning: {warning}", file=sys.stderr)
    if not records:
        names = ", ".join(map(str, paths))
        raise InputError(f"There is no record in {names}. `bench -o` and `suite` write them.")
    return records, [m for file in files for m in without_former_inputs(file)], warnings
