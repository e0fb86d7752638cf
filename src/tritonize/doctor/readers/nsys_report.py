"""An `.nsys-rep`. Its format is private, so an installed nsys exports it first."""

import shutil
import tempfile
from pathlib import Path

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.opening import Opened

_MAGIC = b"NVIDIA Tegra Profiler Report"
_SECONDS = 600
_ELSEWHERE = "Where it was recorded, run `nsys export --type sqlite FILE`, and give that file."


def recognises(opened: Opened) -> bool:
    return opened.head.startswith(_MAGIC)


def read(opened: Opened) -> Profile:
    from tritonize.doctor.readers.nsys_sqlite import read_database
    from tritonize.environment.commands import find_tool, run

    if not (nsys := find_tool("nsys")):
        raise opened.refusal(f"only nsys reads this report, and it is not installed. {_ELSEWHERE}")
    with tempfile.TemporaryDirectory() as folder:
        # nsys goes by the name's ending, and may write beside its input.
        report, export = Path(folder, "report.nsys-rep"), Path(folder, "report.sqlite")
        with opened.binary() as source, report.open("wb") as target:
            shutil.copyfileobj(source, target)
        opened.progress("Exporting with nsys", 0.0)
        options = ("--type", "sqlite", "--output", str(export))
        ran = run(nsys, "export", *options, str(report), seconds=_SECONDS)
        if ran.failure or not export.exists():
            raise opened.refusal(
                f"nsys could not export it ({ran.cause()}). It reads no report of a newer "
                f"version. {_ELSEWHERE}"
            )
        profile = read_database(export, opened)
    profile.format = "Nsight Systems report"
    return profile
