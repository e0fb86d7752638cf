"""`tritonize compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.cli.report import stored
from tritonize.errors import InputError


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A results file, or its folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The results to hold against it.")],
    threshold: Annotated[
        str,
        typer.Option(
            metavar="PERCENT", help="The slowdown to let pass. Wall time gets 10 points more."
        ),
    ] = "5%",
    across_devices: Annotated[
        bool, typer.Option("--across-devices", help="Compare records from different devices.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Set two sets of results against each other, and fail on a real regression."""
    from tritonize.cli.output import show
    from tritonize.report.changes import comparison_report
    from tritonize.report.comparison import compare_results

    fraction = _fraction(threshold)
    (_, before, warned), (_, after, also_warned) = stored([old]), stored([new])
    comparison = compare_results(before, after, fraction, across_devices)
    comparison = comparison.model_copy(update={"warnings": (*warned, *also_warned)})
    show(comparison, comparison_report(comparison), as_json)
    raise typer.Exit(1 if comparison.regressions else 0)


def _fraction(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise InputError(f"--threshold {text} is not a percentage of 0 or more, such as 5%.")
    if 0 < percent < 1 and "%" not in text:
        raise InputError(
            f"--threshold {text} could mean {100 * percent:g}% or {percent:g}%. Write the % sign."
        )
    return percent / 100
