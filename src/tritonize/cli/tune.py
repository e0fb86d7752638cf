"""`tritonize tune`."""

from typing import Annotated

import typer

from tritonize.cli import options


def tune(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A file that optimize wrote. It may be edited.")
    ],
    inputs: options.Inputs = None,
    sweeps: options.Sweeps = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    as_json: options.Json = False,
) -> None:
    """Tune a generated file for this GPU and more sizes, and merge the result into its table."""
    from tritonize.cli.output import progress, show
    from tritonize.problem.sweep import swept
    from tritonize.report.retuning import retuning_report
    from tritonize.search.retune import retune

    spec = options.problem_spec(file, None if sweeps else inputs, tf32, autocast, evaluating)
    specs = swept(spec, inputs or [], sweeps) if sweeps else [spec]
    with progress() as step:
        record = retune(specs, progress=step)
    show(record, retuning_report(record), as_json)
