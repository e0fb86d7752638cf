"""`tritonize port`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.errors import InputError
from tritonize.targets import targets_named


def port(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Any Triton file: file.py, or file.py:launcher.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="GPU",
            help="An architecture or a product, as in sm_90, rtx4090 or mi300x; repeat it for "
            "each. Without it, all.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    sweeps: options.Sweeps = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    every_config: Annotated[
        bool, typer.Option("--configs", help="Show each autotune configuration on its own.")
    ] = False,
    no_search: Annotated[
        bool, typer.Option("--no-search", help="Do not look for a configuration that would fit.")
    ] = False,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--bundle", metavar="DIR", help="Also write binaries that start without a compiler."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the bundle in DIR.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compile a Triton file for GPUs that are not here, and say what fits."""
    from rich.console import Console

    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.port import driver
    from tritonize.port.bundle.build import build_bundle, require_buildable
    from tritonize.report.porting import porting_report

    targets = targets_named(names)
    specs = options.swept_specs(file, inputs, sweeps, tf32, autocast, evaluating, backward)
    if force and not folder:
        raise InputError("--force replaces a bundle. Give it with --bundle DIR.")
    if folder and backward:
        raise InputError(
            "A bundle holds the forward kernels only. Leave out --bundle or --backward."
        )
    if folder:
        require_buildable(folder, force)
    require_room()

    with progress() as step:
        porting = driver.port(specs, targets, progress=step, search=not no_search)
        if not any(result.kernels or result.error for result in porting.targets):
            raise InputError(
                f"{porting.file}: {porting.subject} launches no Triton kernel with these inputs. "
                f"Name the function that does, as {porting.file}:NAME, or give other inputs."
            )
        # Where no NVIDIA target fits, the table says why better than a refusal would.
        nvidia = [result for result in porting.targets if result.target.startswith("sm_")]
        if folder and (not nvidia or any(result.fits for result in nvidia)):
            bundle = build_bundle(specs, targets, folder, force=force, progress=step)
            porting = porting.model_copy(update={"bundle": bundle})
    show(porting, porting_report(porting, every_config, Console().width), as_json)
    if folder and not porting.bundle:
        typer.echo("No bundle was written, since no NVIDIA target fits.", err=True)
    raise typer.Exit(0 if porting.fits and (not porting.bundle or porting.bundle.complete) else 1)
