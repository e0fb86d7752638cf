"""`tritonize bench`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.problem.spec import CandidateSpec


def bench(
    reference: options.Reference,
    candidates: Annotated[
        list[str] | None,
        typer.Argument(metavar="CANDIDATE", help="Any callable: file.py, or file.py:name."),
    ] = None,
    inputs: options.Inputs = None,
    sweeps: options.Sweeps = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    device: options.Device = "cuda",
    max_autotune: options.MaxAutotune = False,
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="Leave torch.compile out.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Time candidates unchecked, and label them so.")
    ] = False,
    exact_shapes: options.ExactShapes = False,
    finite: options.Finite = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    seconds: Annotated[
        float,
        typer.Option(
            "--seconds",
            metavar="SECONDS",
            help="The most time for sampling a size. Tight intervals end it.",
        ),
    ] = 3,
    timeout: options.Timeout = 60,
    seed: options.Seed = 0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RESULTS", help="Add the records to this file."),
    ] = None,
    table: options.Csv = None,
    as_json: options.Json = False,
) -> None:
    """Time eager PyTorch, torch.compile and candidates side by side, against the roofline."""
    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.measure.advice import benchmark_of
    from tritonize.measure.bench import bench_each, named
    from tritonize.measure.options import BenchOptions
    from tritonize.records import store
    from tritonize.report.measurements import benchmark_report
    from tritonize.report.saving import require_apart, require_replaceable
    from tritonize.report.table import write_csv

    specs = options.swept_specs(reference, inputs, sweeps, tf32, autocast, evaluating, backward)
    files = [CandidateSpec.parse(text) for text in candidates or []]
    checking = {"exact_shapes": exact_shapes, "finite": finite, "rtol": rtol, "atol": atol}
    how = BenchOptions(
        device, not no_check, not no_compile, max_autotune, seed, seconds, timeout, checking
    )
    if output:
        store.require_appendable(output)
    if table:
        require_replaceable(table, [*filter(None, [specs[0].path]), *(file.path for file in files)])
    require_apart(output, table)
    require_room()

    records = []
    written: dict[str, str] = {}
    try:
        with progress() as step:
            entrants = named((file.label, file) for file in files)
            for run in bench_each(specs, entrants, how, progress=step):
                records += run
                if output:
                    written.pop("output", None)  # Until they are in it too, not all are stored.
                    store.append(output, run)
                    written["output"] = str(output)
                if table:
                    written.pop("csv", None)
                    write_csv(table, records)
                    written["csv"] = str(table)
    finally:  # What was measured is shown, whatever ended a sweep.
        benchmark = benchmark_of(records).model_copy(update=written)
        if records:
            show(benchmark, benchmark_report(benchmark), as_json)
    raise typer.Exit(0 if benchmark.passed else 1)
