"""`tritonize check`."""

from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.problem.spec import CandidateSpec

_COLOURS = {"correct": "bold green", "wrong": "bold red", "unverifiable": "bold yellow"}


def check(
    reference: options.Reference,
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="The Triton code: file.py, or file.py:name.")
    ],
    inputs: options.Inputs = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail when the candidate refuses an unusual input.")
    ] = False,
    exact_shapes: options.ExactShapes = False,
    finite: options.Finite = False,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Do not settle for Triton's interpreter.")
    ] = False,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Run the trials under compute-sanitizer too.")
    ] = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    timeout: options.Timeout = 60,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="The candidate's limit.  [default: 3/4 of the machine]"),
    ] = None,
    target: options.Target = "sm_90",
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Say whether a Triton implementation computes what the reference does."""
    from rich.text import Text

    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.verify.checker import check_once

    spec = options.problem_spec(reference, inputs, tf32, autocast, evaluating, backward)
    other = CandidateSpec.parse(candidate)
    require_room()
    with progress() as step:
        step("Checking")
        verdict = check_once(
            spec,
            other,
            strict=strict,
            exact_shapes=exact_shapes,
            finite=finite,
            require_gpu=require_gpu,
            sanitize=sanitize,
            rtol=rtol,
            atol=atol,
            timeout=timeout,
            memory=memory,
            target=target,
            seed=seed,
        )
    report = Text(str(verdict))
    report.stylize(_COLOURS[verdict.verdict], 0, len(verdict.verdict) + 1)
    show(verdict, [report], as_json)
    raise typer.Exit(0 if verdict.correct else 1)
