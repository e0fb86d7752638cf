"""Diagnose and time each case study, before and after each fix. Needs a GPU.

python benchmarks/case_studies.py [STUDY...] [--keep DIR]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "examples" / "case_studies"
STUDIES = {
    "training": ["", "--fixed", "--batch 64", "--batch 64 --fixed"],
    "inference": ["", "--fixed"],
    "data_loading": [
        "",
        "--workers 12",
        "--workers 12 --pinned",
        "--workers 12 --pinned --prefetch",
    ],
}


def output(*command: str | Path, folder: Path) -> str:
    ran = subprocess.run([sys.executable, *command], capture_output=True, text=True, cwd=folder)
    if ran.returncode:
        sys.exit(ran.stderr)
    return ran.stdout


def row(study: str, flags: str, folder: Path) -> str:
    script = FOLDER / f"{study}.py", *flags.split()
    time, _, result = output(*script, folder=folder).strip().partition(" ms a step; ")
    kept = folder / "_".join([study, *flags.replace("--", "").split()])
    doctor = "-m", "tritonize", "doctor", "--json", "--keep", kept, "--", sys.executable
    findings = json.loads(output(*doctor, *script, folder=folder))["findings"]
    found = [f"`{x['rule']}` {x['saving_share'] or 0:.0%}" for x in findings[:2]]
    return f"| {study} | {flags} | {float(time):.2f} | {', '.join(found) or 'none'} | {result} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--keep", type=Path, help="Keep the recordings in this folder.")
    options = parser.parse_args()
    print("| Study | Flags | ms a step | Top findings | Result |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for study in options.studies:
            for flags in STUDIES[study]:
                print(row(study, flags, folder), flush=True)


if __name__ == "__main__":
    main()
