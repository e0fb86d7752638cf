"""Choose the tool for a command, and record it. The command runs once, whatever happens."""

import contextlib
import mmap
import re
import shutil
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

from tritonize.doctor.recording import perf
from tritonize.doctor.recording.ncu import record_ncu
from tritonize.doctor.recording.nsys import record_nsys
from tritonize.doctor.recording.pytorch import Hooked
from tritonize.doctor.recording.running import Recorded, Say, must_finish, resolved, run_command
from tritonize.environment.tools import try_tools
from tritonize.errors import InputError, TritonizeError
from tritonize.records.environment import Tool

__all__ = ["Recorded", "record_command"]

_TRIALS = {"nsys": "nsys", "ncu": "ncu-counters", "perf": "perf"}
_TORCH = re.compile(
    rb"\b(?:import [\w ,.]{0,200}\b|from +)torch\b|\btorchrun\b|\btorch\.distributed\b"
)
_CUDA = re.compile(rb"\.nv_fatbin\0|libcudart\.so|libcuda\.so")
_SEARCHED_BYTES = 1 << 20


def record_command(command: list[str], tool: str | None, folder: Path, say: Say) -> Recorded:
    """`tool` is torch, ncu, nsys, perf, or None to choose. Tools are tried only as needed."""
    command = resolved(command)
    if tool not in (None, "torch", *_TRIALS):
        raise InputError(f"{tool} is no tool to record with. Choose torch, ncu, nsys or perf.")
    folder.mkdir(parents=True, exist_ok=True)
    notes: list[str] = []
    order = [tool] if tool else _fitting(command)
    while True:
        name = order.pop(0)
        if name == "torch":
            recorded = _record_hooked(command, folder, say, None)
            break
        tried = try_tools(_TRIALS[name])[_TRIALS[name]]
        if tried.usable and tried.path:
            recorded = _record_with(name, tried.path, command, folder, say, chosen=name == tool)
            break
        gap = _gap(name, tried)
        if name == tool == "ncu" and tried.version and tried.state == "gap":
            # ncu is there but refused. A timeline needs no counters.
            order = [other for other in _fitting(command) if other != "ncu"]
        elif name == tool:
            raise TritonizeError(gap)
        if name == "perf":
            if notes and not _may_be_python(command):
                raise TritonizeError(" ".join(["No profiler can record this.", *notes, gap]))
            order = ["torch"]
        else:
            say(gap)
            notes.append(gap)
    return replace(recorded, notes=[*notes, *recorded.notes])


def _fitting(command: list[str]) -> list[str]:
    if _TORCH.search(" ".join(command).encode(errors="replace")):
        return ["torch"]
    files = [word for word in command[:8] if _is_file(word)]
    if any(_holds(file, _TORCH) for file in files if not _is_binary(file)):
        return ["torch"]
    if any(_holds(file, _CUDA) for file in files if _is_binary(file)):
        return ["nsys", "ncu", "perf"]
    # It may yet import torch, so perf runs with the hook inside.
    return ["perf"]


def _record_with(
    name: str, path: str, command: list[str], folder: Path, say: Say, chosen: bool
) -> Recorded:
    if name == "ncu":
        return record_ncu(command, folder, say)
    if name == "nsys":
        return record_nsys(path, command, folder, say)
    if not chosen:
        return _record_hooked(command, folder, say, path)
    say(f"Counting with perf{'' if must_finish() else f', for {perf.SECONDS:g} s at most'}.")
    counts = folder.absolute() / "perf.txt"
    counted = perf.under_perf(path, command, counts)
    ending = run_command(counted, {"LC_ALL": "C"}, enough=perf.enough)
    return perf.collect(counts, command[0], ending)


def _record_hooked(command: list[str], folder: Path, say: Say, perf_path: str | None) -> Recorded:
    """With PyTorch's profiler and, in case no torch turns up, with perf if its path is given."""
    tools = "perf, or PyTorch's profiler if torch is used" if perf_path else "PyTorch's profiler"
    limit = "" if must_finish() else " A long run is stopped once enough is recorded."
    say(f"Recording with {tools}.{limit}")
    counts = folder.absolute() / "perf.txt"
    scratch = Path(tempfile.mkdtemp(prefix="windows-", dir=folder.absolute()))
    try:
        hooked = Hooked(scratch, say)

        def enough(seconds: float) -> signal.Signals | None:
            if perf_path and not hooked.imported_torch:
                return perf.enough(seconds)
            return hooked.enough(seconds)

        env = hooked.environment() | ({"LC_ALL": "C"} if perf_path else {})
        whole = perf.under_perf(perf_path, command, counts) if perf_path else command
        ending = run_command(whole, env, enough=enough)
        if recorded := hooked.collect(folder, ending):
            if perf_path:
                counts.unlink(missing_ok=True)
            return recorded
        if perf_path:
            return perf.collect(counts, command[0], ending)
        if ending.failed:
            raise TritonizeError(ending.sentence())
        if ending.interrupted:
            raise KeyboardInterrupt
        raise TritonizeError(hooked.why_nothing())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _gap(name: str, tried: Tool) -> str:
    detail = "no CUDA kernel runs here" if tried.state == "skipped" else tried.detail
    return f"{name} cannot be used: {detail}. {tried.advice or ''}".strip()


def _may_be_python(command: list[str]) -> bool:
    return not _is_binary(command[0]) or not _holds(command[0], _CUDA)


def _is_file(word: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return Path(word).is_file()
    return False


def _is_binary(file: str) -> bool:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(4) == b"\x7fELF"
    return False


def _holds(file: str, sign: re.Pattern[bytes]) -> bool:
    """Near either end: a program names its libraries first, and its sections last."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(file, "rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return bool(sign.search(data[:_SEARCHED_BYTES]) or sign.search(data[-_SEARCHED_BYTES:]))
    return False
