"""`tritonize doctor`."""

import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritonize.cli import options
from tritonize.cli.usage import Command
from tritonize.errors import InputError, TritonizeError
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import Target, target_named

if TYPE_CHECKING:
    from tritonize.records.diagnosis import Diagnosis

_COMMAND = "tritonize.doctor.command"
_PYTHON_FILE = re.compile(r".*\.(py|ipynb)(:[^/]*)?", re.DOTALL)


class Tool(StrEnum):
    torch = "torch"
    ncu = "ncu"
    nsys = "nsys"
    perf = "perf"


class DoctorCommand(Command):
    """Keeps what follows `--` apart, where the parser would mix it with the files."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


def doctor(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE",
            help="Profiles, folders of them, - for standard input, or a Triton file: kernel.py, "
            "or kernel.py:launcher. A command after -- is recorded first.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PAGE.html", help="Also draw a page.")
    ] = None,
    before: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="Show what changed since this profile, Triton file or output of --json.",
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Explain every finding, and list every kernel.")
    ] = False,
    problems: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write files for `optimize`.  [default: here]"),
    ] = None,
    tool: Annotated[
        Tool | None, typer.Option("--with", help="Record COMMAND with this tool.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the recording of COMMAND there.")
    ] = None,
    skip: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Leave out this much of COMMAND's start."),
    ] = None,
    finish: Annotated[
        bool, typer.Option("--finish", help="Let COMMAND run to its end once enough is recorded.")
    ] = False,
    inputs: options.Inputs = None,
    target: Annotated[
        str | None,
        typer.Option("--target", "-t", metavar="GPU", help="What to compile a Triton file for."),
    ] = None,
    tf32: options.Tf32 = False,
    autocast: options.Autocast = None,
    evaluating: options.Eval = False,
    backward: options.Backward = False,
    no_counters: Annotated[
        bool, typer.Option("--no-counters", help="Do not run a Triton file under ncu.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Rank what holds a kernel or a program back.

    It reads Nsight Compute, Nsight Systems, PyTorch profiler traces, `ptxas -v`, `perf stat` and
    VTune; examines a Triton file, even without a GPU; or records a command.
    """
    from tritonize.cli.output import show
    from tritonize.cli.scratch import require_room
    from tritonize.doctor.changes import with_changes
    from tritonize.doctor.diagnose import joined
    from tritonize.doctor.problem_files import with_problem_files
    from tritonize.report.diagnosis import diagnosis_report
    from tritonize.report.saving import save

    files, before, command = files or [], before or [], context.meta[_COMMAND]
    if not files and not command:
        raise InputError(
            "Name a profile or a Triton file, or a command to record: "
            "tritonize doctor -- python train.py"
        )
    specs = {
        name: options.problem_spec(name, inputs, tf32, autocast, evaluating, backward)
        for name in files + before
        if _PYTHON_FILE.fullmatch(name) and not os.path.isdir(name)
    }
    if not command:
        _refuse(
            {"--with": tool, "--keep": keep, "--skip": skip, "--finish": finish},
            "a command after --",
        )
    if not specs:
        given = {"--input": inputs, "--target": target, "--tf32": tf32, "--autocast": autocast}
        given |= {"--eval": evaluating, "--backward": backward}
        _refuse({**given, "--no-counters": no_counters}, "a Triton file")
    if output:
        _require_page(output, files + before)
    # The recorder takes these from the environment, which reaches its hook inside the command.
    if skip is not None:
        os.environ["TRITONIZE_RECORD_SKIP"] = str(skip)
    if finish:
        os.environ["TRITONIZE_RECORD_FINISH"] = "1"
    gpu = target_named(target) if target else None
    if specs or command:
        require_room()

    try:
        # What is there already is read first: a recording takes long, and may replace it.
        earlier = _diagnosed(before, specs, gpu, not no_counters) if before else None
        found = _diagnosed(files, specs, gpu, not no_counters)
        if command:
            found = joined([found, _recorded(command, tool, keep)])
    except TritonizeError as error:
        raise InputError(str(error)) from None  # status 1 means "no", which doctor never says
    if earlier:
        found = with_changes(earlier, found)
    found = with_problem_files(found, problems or Path(), everything)
    if output:
        from tritonize.report.diagnosis_page import render_diagnosis

        save(output, render_diagnosis(found))
        found = found.model_copy(update={"output": str(output)})
    show(found, diagnosis_report(found, everything), as_json)


def _refuse(values: dict[str, object], needed: str) -> None:
    for option, value in values.items():
        if value:
            raise InputError(f"{option} is for {needed}, and none is given.")


def _require_page(path: Path, inputs: list[str]) -> None:
    from tritonize.doctor.gathering import holds_profile
    from tritonize.report.saving import require_replaceable

    require_replaceable(path, [Path(name) for name in inputs])
    # As in `doctor -o *.csv`, where the first profile takes the place of the page.
    if holds_profile(path):
        raise InputError(f"{path} is a profile. Name another file to write.")


def _diagnosed(
    names: list[str], specs: dict[str, ProblemSpec], target: Target | None, counters: bool
) -> "Diagnosis":
    from tritonize.cli.output import progress, progress_bar
    from tritonize.doctor.diagnose import joined
    from tritonize.doctor.gathering import diagnose_files

    with progress_bar() as bar:
        parts = [diagnose_files([name for name in names if name not in specs], bar)]
    for name in dict.fromkeys(name for name in names if name in specs):
        from tritonize.doctor.source.driver import diagnose_source

        with progress() as step:
            parts.append(diagnose_source(specs[name], target, counters, step))
    return joined(parts)


def _recorded(command: list[str], tool: Tool | None, keep: Path | None) -> "Diagnosis":
    import tempfile

    from tritonize.cli.output import progress_bar
    from tritonize.doctor.gathering import diagnose_recording
    from tritonize.doctor.recording.record import record_command

    def say(line: str) -> None:
        print(line, file=sys.stderr, flush=True)  # no spinner: the command has the terminal

    if keep:
        try:
            keep.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--keep {keep}: no folder can be made: {error.strerror}.") from None
    with tempfile.TemporaryDirectory(prefix="tritonize-") as passing:
        recorded = record_command(command, tool.value if tool else None, keep or Path(passing), say)
        with progress_bar() as bar:
            found = diagnose_recording(recorded.paths, keep is not None, bar)
    kept = [f"The recording is in {keep}."] if keep else []
    return found.model_copy(update={"notes": [*recorded.notes, *found.notes, *kept]})
