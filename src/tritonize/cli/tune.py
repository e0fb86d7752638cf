"""`tritonize tune`."""

from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.errors import InputError


def tune(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A file that optimize wrote, edited or not; or the word ops."
        ),
    ],
    inputs: options.Inputs = None,
    sweeps: options.Sweeps = None,
    head_sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--head-size", metavar="N", help="For ops: only 16-bit heads of this size. Repeatable."
        ),
    ] = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    as_json: options.Json = False,
) -> None:
    """Tune a generated file, or the attention of ops, for this GPU, and merge into its table."""
    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.report.retuning import retuning_report
    from tritonize.search.retune import retune
    from tritonize.search.retune_ops import retune_ops
    from tritonize.search.workloads import workloads

    if file == "ops":
        if tf32 or autocast or evaluating or backward:
            raise InputError(
                "--backward, --tf32, --autocast and --eval are for a file. Leave them out."
            )
        asked = workloads(head_sizes or [], inputs or [], sweeps or [])
        require_room()
        with progress() as step:
            record = retune_ops(asked, progress=step)
    else:
        if head_sizes:
            raise InputError("--head-size is for `tune ops`. Give a file its sizes with --input.")
        specs = options.swept_specs(file, inputs, sweeps, tf32, autocast, evaluating, backward)
        require_room()
        with progress() as step:
            record = retune(specs, progress=step)
    show(record, retuning_report(record), as_json)
