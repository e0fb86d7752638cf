"""Time a Triton file beside eager and torch.compile. Call both functions in the same worker."""

import functools
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tritonize.errors import TritonizeError
from tritonize.measure.advice import recommend
from tritonize.measure.ceiling import copy_bandwidth, share_of_copy
from tritonize.measure.estimate import estimate
from tritonize.measure.stage import Entry, Gap, Stage
from tritonize.measure.timer import device_times, peak_bytes, wall_times
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.timing import COMPILED, EAGER, TRITON, Contender, Timing


@dataclass(frozen=True)
class _Prepared:
    stage: Stage
    compiled: Entry | Gap


_prepared: _Prepared | None = None


def prepare(spec: ProblemSpec, compile_gap: str | None = None) -> None:
    """Do the slow part of `run`, which needs no candidate: load, warm up eager, compile.

    Given `compile_gap`, torch.compile is left out for that reason, say after it killed a worker.
    """
    global _prepared
    _require_gpu()
    if _prepared is not None:
        release()
        # After a few compilations of one function, torch.compile would silently run it eagerly.
        torch.compiler.reset()
    stage = Stage(load_problem(spec))
    _prepared = _Prepared(stage, Gap(compile_gap) if compile_gap else stage.compiled())
    _driver_version()


def release() -> None:
    """Free the device memory that `prepare` holds."""
    global _prepared
    _prepared = None
    torch.cuda.empty_cache()


def run(
    spec: ProblemSpec, candidate: CandidateSpec, compulsory_bytes: int, budget: float = 0.8
) -> Timing:
    """The contest, in about `budget` seconds once the problem is prepared and the file compiled."""
    if _prepared is None or _prepared.stage.problem.spec != spec:
        prepare(spec)
    assert _prepared is not None
    stage = _prepared.stage
    entries = {EAGER: stage.eager, COMPILED: _prepared.compiled, TRITON: stage.candidate(candidate)}
    copy_gb_per_s = copy_bandwidth(budget / 10)
    contenders = _measure(stage, entries, compulsory_bytes, copy_gb_per_s, budget)
    recommendation, reason = recommend(*contenders)
    return Timing(
        gpu=torch.cuda.get_device_name(),
        torch_version=str(torch.__version__),
        triton_version=importlib.import_module("triton").__version__,
        driver_version=_driver_version(),
        copy_gb_per_s=copy_gb_per_s,
        compulsory_bytes=compulsory_bytes,
        contenders=contenders,
        recommendation=recommendation,
        reason=reason,
    )


def _measure(
    stage: Stage,
    entries: Mapping[str, Entry | Gap],
    compulsory_bytes: int,
    copy_gb_per_s: float,
    budget: float,
) -> list[Contender]:
    thunks = {name: entry.thunk for name, entry in entries.items() if isinstance(entry, Entry)}
    with stage.running():
        device = device_times(thunks, 0.55 * budget, stage.restore)
        wall = wall_times(thunks, 0.35 * budget, stage.restore)
        peaks = {}
        for name, thunk in thunks.items():
            stage.restore()
            peaks[name] = peak_bytes(thunk)

    def contender(name: str, entry: Entry | Gap) -> Contender:
        if isinstance(entry, Gap):
            return Contender(name=name, gap=entry.reason)
        device_us = estimate(device[name])
        return Contender(
            name=name,
            device_us=device_us,
            wall_us=estimate(wall[name]),
            peak_bytes=peaks[name],
            share_of_copy=share_of_copy(compulsory_bytes, device_us.median, copy_gb_per_s),
            first_call_seconds=entry.first_call_seconds,
        )

    return [contender(name, entry) for name, entry in entries.items()]


def _require_gpu() -> None:
    if os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"):
        raise TritonizeError("Nothing is timed in Triton's interpreter. Unset TRITON_INTERPRET.")
    if not torch.cuda.is_available():
        raise TritonizeError("Timing needs a CUDA GPU, and PyTorch sees none.")


@functools.cache
def _driver_version() -> str | None:
    """None where NVIDIA's management library or its Python binding is missing."""
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        return str(nvml.nvmlSystemGetDriverVersion())
    except Exception:
        return None
