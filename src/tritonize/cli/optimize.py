"""`tritonize optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.targets import target_named


def optimize(
    reference: options.Reference,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write.  [default: <stem>_triton.py]"),
    ] = None,
    inputs: options.Inputs = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    target: options.Target = "sm_90",
    seed: options.Seed = 0,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace a file that is not tritonize's unedited output."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Turn PyTorch code into a checked, tuned Triton file."""
    from tritonize.cli.output import progress, show
    from tritonize.report.optimization import optimization_report
    from tritonize.search import writing
    from tritonize.search.optimize import optimize as search

    spec = options.problem_spec(reference, inputs, tf32, autocast, evaluating)
    assert spec.path is not None
    output = output or Path(f"{spec.path.stem}_triton.py")
    writing.require_writable(output, force, spec.path)
    with progress() as step:
        outcome = search(spec, target=target_named(target).name, seed=seed, progress=step)
    record = outcome.record
    if record.verdict == "correct":
        writing.write(output, outcome.source, force, spec.path)
        record.output = str(output)
    show(record, optimization_report(record), as_json)
    raise typer.Exit(0 if record.verdict == "correct" else 1)
