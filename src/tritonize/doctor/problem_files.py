"""Write the problem files that findings carry, and never replace a file."""

import itertools
import os
import re
import shlex
from pathlib import Path

from tritonize.doctor.timelines.problem import TRAINED
from tritonize.records.diagnosis import Diagnosis, Finding
from tritonize.records.stamp import checksum, provenance, stamped

FEW = 3
"""A long trace has dozens of chains, and the folder is the user's."""


def with_problem_files(found: Diagnosis, folder: Path, every: bool = False) -> Diagnosis:
    """The advice of the best findings with a problem gains a last line: the command to run."""
    texts = list(dict.fromkeys(finding.problem for finding in found.findings if finding.problem))
    wanted = texts if every else texts[:FEW]
    findings, notes = list(found.findings), list(found.notes)
    for index, finding in enumerate(findings):
        if finding.problem in wanted:
            try:
                findings[index] = _advised(finding, _written(finding, folder))
            except OSError as error:
                notes.append(
                    f"No problem file could be written in {folder.absolute()}: {error.strerror}. "
                    "Name another folder with --problems DIR."
                )
                break
    if len(texts) > len(wanted):
        notes.append(
            f"Only the best {FEW} of {len(texts)} problem files are written without --all."
        )
    return found.model_copy(update={"findings": findings, "notes": notes})


def _written(finding: Finding, folder: Path) -> Path:
    """Its name comes from its text, so a second run finds it and another profile leaves it be."""
    text = f"{(finding.problem or '').rstrip()}\n\n\n"
    stem = re.sub(r"\W", "_", f"{finding.rule}_{checksum(text)[:6]}")
    folder.mkdir(parents=True, exist_ok=True)
    numbered = (folder / f"{stem}{f'_{n}' * (n > 1)}.py" for n in itertools.count(1))
    path = next(path for path in numbered if not os.path.lexists(path) or _holds(path, text))
    if not path.exists():
        file = path.open("x", encoding="utf-8")
        try:
            with file:
                file.write(stamped(text))
        except OSError:
            path.unlink()
            raise
    return path


def _holds(path: Path, text: str) -> bool:
    if not path.is_file() or provenance(path) != "ours":
        return False
    return path.read_text("utf-8-sig").startswith(text)


def _advised(finding: Finding, path: Path) -> Finding:
    name = f"./{path}" if str(path).startswith("-") else str(path)
    flags = ["--backward"] * (TRAINED in (finding.problem or ""))
    advice = f"{finding.advice}\n{shlex.join(['tritonize', 'optimize', name, *flags])}"
    return finding.model_copy(update={"advice": advice, "problem_file": name})
