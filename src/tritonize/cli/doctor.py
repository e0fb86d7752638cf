"""`tritonize doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from tritonize.cli import options


def doctor(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Profiles.")],
    as_json: options.Json = False,
) -> None:
    """Rank what holds a kernel or a program back."""
    from rich.text import Text

    from tritonize.cli.output import show
    from tritonize.doctor.diagnose import diagnose
    from tritonize.doctor.readers import read_profile

    found = diagnose([read_profile(path) for path in files])
    lines = [f"{f.rule} {f.subject}\n  {f.evidence}\n  {f.advice}" for f in found.findings]
    show(found, [Text(line) for line in [*lines, *found.notes]], as_json)
