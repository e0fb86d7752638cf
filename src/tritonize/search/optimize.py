"""The main job, driven from a process that need not import torch."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from tritonize.measure import WORKER_ENV
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.optimization import Optimization, TunedKernel
from tritonize.records.timing import Timing
from tritonize.records.verdict import Verdict
from tritonize.search.writing import finished, stored_by_content, with_table
from tritonize.verify.checker import Checker
from tritonize.worker import Worker, WorkerError
from tritonize.worker.gpu import gpu_is_likely

_WORKBENCH = "tritonize.search.workbench"
_CONTEST = "tritonize.measure.contest"
_COMPILE_SECONDS = 600.0


@dataclass(frozen=True)
class Outcome:
    source: str
    record: Optimization


def optimize(
    spec: ProblemSpec,
    *,
    isolate: bool = True,
    target: str = "sm_90",
    seed: int = 0,
    progress: Callable[[str], None] = lambda step: None,
) -> Outcome:
    """Compile, tune, check and time. The slow preparations all start at once, side by side."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-")))
        bench = stack.enter_context(Worker(WORKER_ENV if isolate else {}, isolate))
        progress("Compiling")
        compiling = bench.submit(f"{_WORKBENCH}:compile_problem", spec, timeout=_COMPILE_SECONDS)
        gpu = gpu_is_likely() if isolate else compiling.result()[1]
        helpers = stack.enter_context(_Helpers(spec, gpu, isolate))
        generated, found_gpu = compiling.result()
        if found_gpu != gpu:
            helpers.close()
            gpu, helpers = found_gpu, stack.enter_context(_Helpers(spec, found_gpu, isolate))

        tuned: list[TunedKernel] = []
        if gpu and generated.kernels:
            progress("Tuning")
            draft = stored_by_content(folder, generated.source)
            # If the kernels are at fault, the checker says how.
            with contextlib.suppress(WorkerError):
                tuned = bench.call(f"{_WORKBENCH}:tune_file", spec, draft, generated)
        source = with_table(generated, tuned)
        candidate = CandidateSpec(stored_by_content(folder, source), generated.name)

        progress("Checking" if gpu else "Checking in Triton's interpreter")
        verdict = helpers.checker.check(
            candidate, own=True, needs_kernel=False, seed=seed, target=target
        )
        timing = None
        if gpu and verdict.correct:
            progress("Timing beside eager and torch.compile")
            timing = helpers.time(candidate, generated)
        record = _record(generated, verdict, tuned, timing, time.monotonic() - start)
    origin = f"the reference in {spec.path.name}" if spec.path else "a reference in PyTorch"
    return Outcome(finished(source, record, origin), record)


class _Helpers(contextlib.ExitStack):
    """The checker and, with a GPU, the worker that times. Both prepare in the background."""

    def __init__(self, spec: ProblemSpec, gpu: bool, isolate: bool) -> None:
        super().__init__()
        self.spec = spec
        with contextlib.ExitStack() as starting:
            if gpu:
                self.timer = starting.enter_context(Worker(WORKER_ENV if isolate else {}, isolate))
                self.prepared: Future[None] = self.timer.submit(
                    f"{_CONTEST}:prepare", spec, timeout=_COMPILE_SECONDS
                )
                starting.callback(lambda: isolate or self.timer.call(f"{_CONTEST}:release"))
            self.checker = starting.enter_context(Checker(spec, gpu, isolate))
            self.push(starting.pop_all())

    def time(self, candidate: CandidateSpec, generated: Generated) -> Timing:
        try:
            self.prepared.result()
        except WorkerError as error:  # torch.compile crashed or hung
            self.timer.call(f"{_CONTEST}:prepare", self.spec, error.cause)
        return self.timer.call(f"{_CONTEST}:run", self.spec, candidate, generated.compulsory_bytes)


def _record(
    generated: Generated,
    verdict: Verdict,
    tuned: list[TunedKernel],
    timing: Timing | None,
    seconds: float,
) -> Optimization:
    recommendation, reason = "untimed", "There is no GPU here, so nothing was timed or tuned."
    if not verdict.correct:
        recommendation, reason = "keep-pytorch", "The generated file did not pass the check."
    elif not generated.kernels:
        recommendation, reason = "keep-pytorch", "Keep PyTorch: nothing here became a kernel."
    elif timing:
        recommendation, reason = timing.recommendation, timing.reason
    return Optimization.model_validate(
        {
            **{key: getattr(verdict, key) for key in ("verdict", "failures", "limits", "method")},
            "name": generated.name,
            "kernels": verdict.kernels,
            "torch_ops": generated.torch_ops,
            "domain": generated.domain,
            "tuned": tuned,
            "timed": timing is not None,
            "timing": timing,
            "recommendation": recommendation,
            "reason": reason,
            "seconds": seconds,
        }
    )
