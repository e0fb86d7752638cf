"""Which profilers and checkers work here. Each is tried, and no setting is changed."""

import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tritonize.environment import bare_kernel
from tritonize.environment.commands import Ran, find_tool, run
from tritonize.records.environment import Tool

SECONDS = 30.0
_KERNEL = (sys.executable, "-I", "-S", bare_kernel.__file__)
_METRIC = "smsp__inst_executed.sum"

_INSTALL = {
    "ncu": "Install Nsight Compute (conda-forge: nsight-compute), or add its folder to the PATH.",
    "nsys": "Install Nsight Systems, or add its folder to the PATH.",
    "perf": "Install perf (Debian: linux-perf; Ubuntu: linux-tools-$(uname -r)).",
    "compute-sanitizer": "Install the CUDA toolkit (conda-forge: cuda-sanitizer-api), "
    "or set CUDA_HOME.",
}

# What a tool prints, and what to do about it. The first that matches is given.
_ADVICE = {
    "ERR_NVGPUCTRPERM": "Run as root or with CAP_SYS_ADMIN (docker: --cap-add=SYS_ADMIN), or have "
    "the nvidia module loaded with NVreg_RestrictProfilingToAdminUsers=0.",
    "driver resource was unavailable": "Another profiler holds the counters. If it is DCGM, have "
    "it paused with `dcgmi profile --pause`.",
    "LibraryNotLoaded|Device not supported": "Use a version that supports this GPU and driver, "
    "outside sandboxes such as gVisor.",
    "importer": "Install NVIDIA's full Nsight Systems package: this copy lacks "
    "the importer that makes reports.",
    "perf_event_paranoid": "Run with CAP_PERFMON, or have kernel.perf_event_paranoid set to 2 or "
    "lower.",
    "not found for kernel": _INSTALL["perf"],
    "<not supported>": "Profile on bare metal, or in a virtual machine that exposes the CPU's "
    "counters.",
}


@dataclass(frozen=True)
class _Trial:
    program: str
    attempt: Callable[[str, float], tuple[Ran, bool]]
    """From the program's path and a time limit to its run, and whether that showed the ability."""
    ability: str
    needs_gpu: bool = False


def _starts(path: str, seconds: float) -> tuple[Ran, bool]:
    ran = run(path, "--version", seconds=seconds)
    return ran, not ran.failure


def _reads_counters(path: str, seconds: float) -> tuple[Ran, bool]:
    # By default ncu would lock the GPU's clocks and flush its caches, under other people's work.
    harmless = ("--clock-control", "none", "--cache-control", "none")
    ran = run(path, *harmless, "--csv", "--metrics", _METRIC, *_KERNEL, seconds=seconds)
    return ran, bool(re.search(rf'"{_METRIC}","[^"]*","[1-9]', ran.output))


def _traces(path: str, seconds: float) -> tuple[Ran, bool]:
    """Without its importer nsys still exits with 0, so only the report shows that it works."""
    options = ("--trace=cuda", "--sample=none", "--cpuctxsw=none")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ran = run(path, "profile", *options, f"--output={folder}/trial", *_KERNEL, seconds=seconds)
        return ran, not ran.failure and Path(folder, "trial.nsys-rep").exists()


def _checks_memory(path: str, seconds: float) -> tuple[Ran, bool]:
    ran = run(path, "--tool", "memcheck", *_KERNEL, seconds=seconds)
    return ran, bare_kernel.RAN in ran.output and "ERROR SUMMARY: 0 errors" in ran.output


def _counts(event: str) -> Callable[[str, float], tuple[Ran, bool]]:
    def attempt(path: str, seconds: float) -> tuple[Ran, bool]:
        idle = (sys.executable, "-I", "-S", "-c", "")
        ran = run(path, "stat", "-x,", "-e", event, "--", *idle, seconds=seconds)
        if refusal := re.search(r"^(<not \w+>),", ran.output, re.MULTILINE):
            return Ran(refusal[1], ran.failure), False
        return ran, bool(re.search(rf"^[\d.]+,\w*,[^,]*{event}", ran.output, re.MULTILINE))

    return attempt


_TRIALS = {
    "ncu": _Trial("ncu", _starts, "start"),
    "ncu-counters": _Trial("ncu", _reads_counters, "read a kernel's counters", needs_gpu=True),
    "nsys": _Trial("nsys", _traces, "trace a kernel into a report", needs_gpu=True),
    "compute-sanitizer": _Trial(
        "compute-sanitizer", _checks_memory, "check a kernel's memory accesses", needs_gpu=True
    ),
    "perf": _Trial("perf", _counts("task-clock"), "time a program"),
    "perf-counters": _Trial("perf", _counts("cycles"), "count the CPU's cycles"),
}


def try_tools(*names: str, seconds: float = SECONDS) -> dict[str, Tool]:
    """Try these tools, or all, side by side. `seconds` limits each program that is run."""
    wanted = names or tuple(_TRIALS)
    paths = {name: find_tool(_TRIALS[name].program) for name in wanted}
    # If the kernel fails by itself, its failure under a tool says nothing about the tool.
    needed = any(paths[name] and _TRIALS[name].needs_gpu for name in wanted)
    gpu = needed and bare_kernel.RAN in run(*_KERNEL, seconds=seconds).output
    with ThreadPoolExecutor(len(wanted)) as pool:
        found = pool.map(lambda name: _tried(name, paths[name], gpu, seconds), wanted)
        tools = dict(zip(wanted, found, strict=True))
    for name, tool in tools.items():
        program = tools.get(_TRIALS[name].program, tool)
        if program is not tool and not program.usable:
            tool.state, tool.detail, tool.advice = "skipped", f"needs {program.name}", None
    return tools


def _tried(name: str, path: str | None, gpu: bool, seconds: float) -> Tool:
    trial = _TRIALS[name]
    if path is None:
        return Tool(name=name, state="gap", detail="not found", advice=_INSTALL[trial.program])
    ran, works = _starts(path, seconds)
    version = re.search(r"\bversion (\d+(?:\.\d+){1,2})", ran.output, re.IGNORECASE)
    tool = Tool(name=name, state="ok", detail=f"can {trial.ability}", path=path)
    tool.version = version[1] if version else None
    if works and trial.needs_gpu and not gpu:
        tool.state, tool.detail = "skipped", "not tried, since no CUDA kernel runs here"
        return tool
    if works and trial.attempt is not _starts:
        ran, works = trial.attempt(path, seconds)
    if not works:
        tool.state, tool.detail = "gap", f"cannot {trial.ability}: {ran.cause()}"
        tool.advice = advice_for(trial.program, ran.output)
    return tool


def advice_for(program: str, output: str | None = None) -> str:
    """What to do about a program that printed this or, with no output, was not found."""
    if output is None:
        return _INSTALL[program]
    known = (advice for sign, advice in _ADVICE.items() if re.search(sign, output))
    return next(known, f"Run {program} by hand for its whole message.")
