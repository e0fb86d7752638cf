"""The `tritonize` command. Commands import their work late, so that `--help` is instant."""

import errno
import sys
from typing import Annotated

import typer

from tritonize.cli.bench import bench
from tritonize.cli.check import check
from tritonize.cli.compare import compare
from tritonize.cli.doctor import DoctorCommand, doctor
from tritonize.cli.env import env
from tritonize.cli.optimize import optimize
from tritonize.cli.port import port
from tritonize.cli.report import report
from tritonize.cli.scratch import blaming_a_full_disk
from tritonize.cli.streams import forgiving
from tritonize.cli.suite import suite
from tritonize.cli.tune import tune
from tritonize.cli.usage import Command
from tritonize.errors import InputError, TritonizeError
from tritonize.version import __version__

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (optimize, check, bench, suite, report, compare, doctor, port, tune, env):
    app.command(
        cls=DoctorCommand if command is doctor else Command,
        short_help=str(command.__doc__).partition("\n")[0],  # or the list would cut it short
    )(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tritonize {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """PyTorch code in; a readable, checked, tuned Triton file out, with the evidence."""


def main() -> None:
    with forgiving("stderr"):
        try:
            _run()
        except TritonizeError as error:
            from tritonize.report.wording import printable

            print(f"Error: {printable(str(error))}", file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)


def _run() -> None:
    try:
        with forgiving("stdout"), blaming_a_full_disk():
            app(prog_name="tritonize")
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        file = error.filename or "A file"
        raise InputError(f"{file} could not be written: {error.strerror}.") from None
