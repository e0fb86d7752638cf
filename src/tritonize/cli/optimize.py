"""`tritonize optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.errors import InputError
from tritonize.targets import target_named


def optimize(
    reference: options.Reference,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT.py",
            help="The file to write.  [default: <stem>_triton.py]",
        ),
    ] = None,
    inputs: options.Inputs = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    target: options.Target = "sm_90",
    seed: options.Seed = 0,
    route: Annotated[
        str | None,
        typer.Option(
            metavar="WHOSE",
            help="Whose matmuls and convolutions: triton or vendor.  [default: the fastest]",
        ),
    ] = None,
    llm: options.Llm = None,
    llm_command: options.LlmCommand = None,
    generator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHO",
            help="Only these write kernels: compiler, llm or user. Repeat it, or use commas.",
        ),
    ] = None,
    candidate: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Enter your own kernel, as file.py[:name]. Repeatable."),
    ] = None,
    rounds: options.Rounds = None,
    samples: options.Samples = None,
    max_tokens: options.MaxTokens = None,
    transcript: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Where prompts and replies are kept, and a run resumes from.  "
            "[default: the output's name with .llm.jsonl]",
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace a file that is not tritonize's unedited output."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Turn PyTorch code into a checked, tuned Triton file."""
    from tritonize.cli.output import progress, show
    from tritonize.cli.scratch import require_room
    from tritonize.report.optimization import optimization_report
    from tritonize.report.saving import same_file
    from tritonize.search import writing
    from tritonize.search.generators import generators_from
    from tritonize.search.optimize import optimize as search

    spec = options.problem_spec(reference, inputs, tf32, autocast, evaluating, backward)
    assert spec.path is not None
    output = output or Path(f"{spec.path.stem}_triton.py")
    if llm is not None or llm_command is not None:
        transcript = transcript or output.parent / f"{output.stem}.llm.jsonl"
    if transcript and transcript.resolve() == output.resolve():
        raise InputError(f"{output} cannot be both the output and the transcript. Name another.")
    generators = generators_from(
        llm, llm_command, generator, candidate, rounds, samples, max_tokens, transcript
    )
    if any(same_file(file.path, output) for file in generators.candidates):
        writing.require_ours(output)
    writing.require_writable(output, force, spec.path)
    target = target_named(target).name
    require_room()
    with progress() as step:
        outcome = search(
            spec, target=target, seed=seed, progress=step, generators=generators, route=route
        )
    record = outcome.record
    if record.verdict == "correct":
        writing.write(output, outcome.source, force, spec.path)
        record.output = str(output)
    show(record, optimization_report(record), as_json)
    raise typer.Exit(0 if record.verdict == "correct" else 1)
