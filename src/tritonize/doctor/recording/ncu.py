"""Record kernels' counters with Nsight Compute. Clocks are never touched."""

import re
import signal
from collections.abc import Sequence
from pathlib import Path

from tritonize.doctor.kernels.metrics import NCU_ARGUMENTS
from tritonize.doctor.recording.running import Ending, Recorded, Say, resolved, run_command
from tritonize.environment.commands import Ran, find_tool, run
from tritonize.environment.tools import advice_for
from tritonize.errors import TritonizeError

MAX_LAUNCHES = 100
LAUNCHES_EACH, LAUNCHES_OF_NAMED = 2, 8
QUIET_SECONDS = 60.0
"""A program that has launched no new kernel for this long is in its loop, and is stopped."""

# One launch, in ncu's log.
_PROFILED = re.compile(r"^==PROF== Profiling .* pass(?:es)?$", re.MULTILINE)


def record_counters(command: Sequence[str], folder: Path, kernels: Sequence[str] = ()) -> Path:
    """A CSV file of the first launches of each of these kernels, or of all.

    Raises TritonizeError, with advice, where ncu is missing or refused, or the command fails.
    """
    path, ending = _record(command, folder, kernels)
    if ending.interrupted:
        raise KeyboardInterrupt
    if ending.failed:
        raise TritonizeError(f"{ending.sentence()} It ran under ncu.")
    return path


def record_ncu(command: list[str], folder: Path, say: Say) -> Recorded:
    say("Recording with Nsight Compute, which replays each kernel many times.")
    path, ending = _record(command, folder, ())
    note = (
        f"Recorded the first {LAUNCHES_EACH} launches of each kernel, and {MAX_LAUNCHES} at most, "
        "with cold caches. Savings are of those launches, however often a kernel runs."
    )
    return Recorded([path], [note, *ending.notes()])


def _record(command: Sequence[str], folder: Path, kernels: Sequence[str]) -> tuple[Path, Ending]:
    ncu = find_tool("ncu")
    if ncu is None:
        raise TritonizeError(f"ncu was not found. {advice_for('ncu')}")
    folder.mkdir(parents=True, exist_ok=True)
    log, report, table = (folder.absolute() / f"ncu.{end}" for end in ("log", "ncu-rep", "csv"))
    for stale in (log, report, table):
        stale.unlink(missing_ok=True)
    # A report is written launch by launch, so it survives a run that is stopped.
    options = ["--clock-control", "none", "--target-processes", "all", *_filter(kernels)]
    options += ["--log-file", _literal(log), "--export", _literal(report), *NCU_ARGUMENTS]
    ending = run_command([ncu, *options, *resolved(command)], {"LC_ALL": "C"}, enough=_Quiet(log))
    said = _text(log)
    if not report.exists():
        raise TritonizeError(_why_nothing(said, ending, kernels))
    page = ("--csv", "--page", "raw", "--print-units", "base", "--log-file", _literal(table))
    ran = run(ncu, "--import", str(report), *page, seconds=120)
    if ran.failure or not table.exists():
        cause = Ran(_text(table) + ran.output, ran.failure).cause()
        raise TritonizeError(f"ncu could not read its own report: {cause}.")
    if len(_PROFILED.findall(said)) >= MAX_LAUNCHES:
        ending = Ending(ending.status, ending.seconds, stopped=True)
    return table, ending


def _filter(kernels: Sequence[str]) -> list[str]:
    count = LAUNCHES_OF_NAMED if kernels else LAUNCHES_EACH
    launches = "|".join(str(number + 1) for number in range(count))
    if kernels:
        # A colon would end the field, and a function's name has no namespace.
        names = "|".join(re.escape(name.rpartition(":")[2]) for name in kernels)
        chosen = ["--kernel-id", f"::regex:^({names})$:{launches}"]
    else:
        # By function name, all of PyTorch's elementwise kernels would count as one.
        chosen = ["--kernel-name-base", "mangled", "--kernel-id", f":::{launches}"]
    return [*chosen, "--launch-count", str(MAX_LAUNCHES), "--kill", "yes"]


class _Quiet:
    def __init__(self, log: Path) -> None:
        self._log, self._size, self._since = log, 0, 0.0

    def __call__(self, seconds: float) -> signal.Signals | None:
        size = self._log.stat().st_size if self._log.exists() else 0
        if size != self._size:
            self._size, self._since = size, seconds
        quiet = seconds - self._since > QUIET_SECONDS
        return signal.SIGINT if quiet and _PROFILED.search(_text(self._log)) else None


def _why_nothing(said: str, ending: Ending, kernels: Sequence[str]) -> str:
    errors = [line for line in said.splitlines() if "==ERROR==" in line]
    if own := [line for line in errors if "application returned an error" not in line]:
        cause = Ran("\n".join(own), None).cause()
        return f"ncu could not read the counters: {cause}. {advice_for('ncu', said)}"
    if ending.status:
        return f"{ending.sentence()} ncu had recorded no kernel by then."
    wanted = f"none of {', '.join(kernels)}" if kernels else "no CUDA kernel"
    return f"ncu recorded nothing: the command launched {wanted}."


def _literal(path: Path) -> str:
    return str(path).replace("%", "%%")


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
