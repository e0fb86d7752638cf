"""`tritonize suite`."""

import math
import signal
from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options
from tritonize.errors import InputError
from tritonize.targets import target_named

_INTERRUPTED = 130


def suite(
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The folder to write, or to resume."),
    ],
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH", help="Files or folders of problems.  [default: the built-in ones]"
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Take the problems named so, as in 'softmax*'."),
    ] = None,
    candidates: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Do not generate: check and time <name>_triton.py or <name>.py."
        ),
    ] = None,
    llm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROVIDER:MODEL",
            help="Compare this model too: anthropic:MODEL or openai:MODEL. May be repeated.",
        ),
    ] = None,
    llm_command: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CMD", help="The same for a program that reads a prompt and prints a reply."
        ),
    ] = None,
    rounds: options.Rounds = None,
    samples: options.Samples = None,
    max_tokens: options.MaxTokens = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    device: options.Device = "cuda",
    max_autotune: options.MaxAutotune = False,
    exact_shapes: options.ExactShapes = False,
    finite: options.Finite = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    target: options.Target = "sm_90",
    no_port: Annotated[
        bool, typer.Option("--no-port", help="Save the time of compiling for other GPUs.")
    ] = False,
    seed: options.Seed = 0,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop after this long. The next run goes on."),
    ] = None,
    timeout: options.Timeout = 60,
    problem_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The limit on one problem's own work.")
    ] = 600,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the stored failures again.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            min=1,
            metavar="N",
            help="Problems in flight on each GPU.  [default: what cores and memory allow]",
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT.")
    ] = None,
    table: options.Csv = None,
    as_json: options.Json = False,
) -> None:
    """Generate, check and time many problems, and report on them. It resumes where it stopped."""
    from tritonize.cli.output import show
    from tritonize.cli.scratch import require_room
    from tritonize.suite.discover import discover
    from tritonize.suite.models import with_writers, writers_from
    from tritonize.suite.outcome import suite_report
    from tritonize.suite.progress import Progress
    from tritonize.suite.run import Plan, run_suite
    from tritonize.suite.task import Method
    from tritonize.worker.sandbox import sandboxed

    given = {"exact_shapes": exact_shapes, "finite": finite, "rtol": rtol, "atol": atol}
    checking = tuple((name, x) for name, x in given.items() if x is not None and x is not False)
    if checking and candidates is None:
        raise InputError(f"--{checking[0][0].replace('_', '-')} is only for --candidates.")
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise InputError("A tolerance cannot be negative. Leave it out to have it derived.")
    method = Method(
        options.settings(tf32, autocast, evaluating, backward),
        device,
        max_autotune,
        seed,
        target_named(target).name,
        generate=candidates is None,
        call_timeout=timeout,
        checking=checking,
        port=not no_port,
    )
    if method.bench_options().device == "cpu" and method.generate:
        raise InputError(
            "Generated kernels cannot be timed on a CPU. Add --candidates DIR to time your own "
            "PyTorch code there, or leave out --device."
        )
    if (llm or llm_command) and (ray is not None or candidates):
        raise InputError(
            "Models cannot be compared on Ray, since no key is ever sent to a cluster. Leave out "
            "--ray, and run it on a machine with GPUs."
            if ray is not None
            else "--candidates takes the place of every generator. Give the models a run of their "
            "own: the same folder will show both."
        )
    writers = writers_from(llm or [], llm_command or [], output, rounds, samples, max_tokens)
    seconds = math.inf if budget is None else budget
    plan = Plan(output, problem_timeout, seconds, jobs, ray, retry_failed, table)
    found = discover(paths or [], method, only or [], candidates)
    require_room()
    progress = Progress()
    if found.skipped:
        names = ", ".join(file.name for file in found.skipped[:10])
        more = f" and {len(found.skipped) - 10:,} more" * (len(found.skipped) > 10)
        progress.note(f"Passed over, for want of get_inputs(): {names}{more}.")
    for number, writer in enumerate(writers[len(llm or []) :], 1):
        progress.note(f"--llm-command {number} is called {writer.name}.")
    if writers:
        progress.note(sandboxed().note)
    # A scheduler's warning is as good as Ctrl-C: there is still time to write the page.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = run_suite(with_writers(found.tasks, writers), plan, progress)
    show(outcome, suite_report(outcome), as_json)
    raise typer.Exit(_INTERRUPTED if outcome.ending == "interrupted" else int(not outcome.passed))
