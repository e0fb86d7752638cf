"""The main job, driven from a process that need not import torch."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tritonize.errors import InputError
from tritonize.measure import WORKER_ENV
from tritonize.measure.advice import timing_of
from tritonize.measure.bench import checked_fields
from tritonize.measure.options import BenchOptions
from tritonize.measure.referee import Alone, Referee
from tritonize.port.driver import Porter
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.generated import Generated
from tritonize.records.measurement import Measurement, text_hash
from tritonize.records.optimization import (
    Evidence,
    Optimization,
    TableEntry,
    TargetFit,
    TunedKernel,
)
from tritonize.records.timing import TRITON, Timing
from tritonize.records.verdict import Verdict
from tritonize.search.fitting import Fitter, as_on, awaited, for_every_size
from tritonize.search.generators import Generators
from tritonize.search.outcome import Outcome, origin_of
from tritonize.search.writing import finished, stored_by_content, with_table
from tritonize.targets import target_named
from tritonize.verify.checker import Checker
from tritonize.worker import Worker, WorkerError
from tritonize.worker.gpu import gpu_is_likely

_WORKBENCH = "tritonize.search.workbench"
_CONTEST_SECONDS = 0.8
_COMPILE_SECONDS = 600.0


def optimize(
    spec: ProblemSpec,
    *,
    isolate: bool = True,
    target: str = "sm_90",
    seed: int = 0,
    progress: Callable[[str], None] = lambda step: None,
    alone: Alone = contextlib.nullcontext,
    env: Mapping[str, str] | None = None,
    options: BenchOptions | None = None,
    generators: Generators | None = None,
) -> Outcome:
    """Find the best file that the generators can write.

    Given `options`, the contest is run by them, and leaves records whatever the verdict.
    """
    ours = functools.partial(_compiled, spec, isolate, target, seed, progress, alone, env, options)
    if not (generators and generators.foreign):
        return ours()
    if not isolate:
        raise InputError(
            "A model's or a user's kernels run only in workers, so isolate=False cannot go with "
            "llm, llm_command or candidates."
        )
    from tritonize.search.arena import Setting  # The default path has no use for all this.
    from tritonize.search.tournament import tournament

    contest = options or BenchOptions(seed=seed, seconds=_CONTEST_SECONDS)
    setting = Setting(spec, target, seed, contest, bool(options), progress, alone, env or {})
    return tournament(setting, generators, ours)


def _compiled(
    spec: ProblemSpec,
    isolate: bool,
    target: str,
    seed: int,
    progress: Callable[[str], None],
    alone: Alone,
    env: Mapping[str, str] | None,
    options: BenchOptions | None,
) -> Outcome:
    """Compile, tune, check, port and time. The slow preparations all start at once."""
    start, env = time.monotonic(), dict(env or {})
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-")))
        bench = stack.enter_context(Worker(WORKER_ENV | env if isolate else {}, isolate))
        progress("Compiling")
        compiling = bench.submit(f"{_WORKBENCH}:compile_problem", spec, timeout=_COMPILE_SECONDS)
        gpu = gpu_is_likely() if isolate else compiling.result()[1]
        referee, contest = None, options or BenchOptions(seed=seed, seconds=_CONTEST_SECONDS)
        if gpu or options:
            referee = stack.enter_context(Referee(spec, contest, isolate, env))
        checker = stack.enter_context(Checker(spec, gpu, isolate, env=env))
        # It cannot be waited for, so behind a gate it starts only after tuning.
        early = gpu and alone is contextlib.nullcontext
        porter = stack.enter_context(Porter(env)) if early else None
        generated, found_gpu = compiling.result()
        if found_gpu != gpu:
            checker.close()
            gpu = found_gpu
            checker = stack.enter_context(Checker(spec, gpu, isolate, env=env))
            if gpu and not referee:
                referee = stack.enter_context(Referee(spec, contest, isolate, env))

        here = target_named(target).name
        if gpu and generated.kernels:
            here = bench.call(f"{_WORKBENCH}:architecture")

        def tune(entries: list[TableEntry]) -> list[TunedKernel]:
            if not (gpu and generated.kernels):
                return []
            progress("Tuning")
            arguments = spec, stored_by_content(folder, with_table(generated, entries)), generated
            # If the kernels are at fault, the checker says how.
            with contextlib.suppress(WorkerError):
                bench.call(f"{_WORKBENCH}:prepare_tuning", *arguments, timeout=_COMPILE_SECONDS)
                if referee and alone is not contextlib.nullcontext:
                    referee.settle()  # The gate takes this task for idle while it waits.
                    checker.settle()
                with alone():
                    return bench.call(f"{_WORKBENCH}:finish_tuning", timeout=_COMPILE_SECONDS)
            return []

        def check(entries: list[TableEntry]) -> tuple[CandidateSpec, Verdict]:
            progress("Checking" if gpu else "Checking in Triton's interpreter")
            source = with_table(generated, entries)
            if entries and not gpu:
                source = as_on(here, source, generated)
            file = CandidateSpec(stored_by_content(folder, source), generated.name)
            return file, checker.check(
                file,
                own=True,
                needs_kernel=False,
                seed=seed,
                target=target,
                timeout=contest.timeout,
            )

        tuned = tune([])
        if generated.kernels and not porter and (gpu or not isolate):
            porter = stack.enter_context(Porter(env))
        fits: list[TargetFit] = []
        with Fitter(folder, bench, porter) as fitter:  # It has ended before anything is timed.
            fitting = fitter.submit(spec, generated) if generated.kernels else None
            candidate, verdict = check([*tuned])
            # Defaults nearly always fit, so the first check does not wait to hear that they do.
            may_not_fit = any(failure.check == "compile" for failure in verdict.failures)
            if fitting and (verdict.correct or may_not_fit):
                progress("Compiling for other GPUs" if verdict.correct else f"Fitting to {here}")
                fits = awaited(fitting)
        if mending := [] if verdict.correct else for_every_size(fits, here):
            tuned = tune(mending)
            candidate, verdict = check([*tuned, *mending])
        # What passed here fits, and any other entry would change what was checked.
        evidence: Evidence = "measured" if gpu else "compiled only"
        checked = TargetFit(target=here, fits=True, evidence=evidence, entries=mending)
        fits = [checked if x.target == here and (gpu or mending) else x for x in fits]
        fits = fits if verdict.correct else []
        run: list[Measurement] = []
        if referee and (options or (gpu and verdict.correct)):
            if gpu:
                progress("Timing beside eager and torch.compile")
            known = checked_fields(verdict, referee.options) | {"torch_ops": generated.torch_ops}
            entrants = {} if "gap" in known else {TRITON: candidate}
            run = referee.measure(entrants, {TRITON: known}, alone)
        timing = timing_of(run) if gpu and run and verdict.correct else None
        record = _record(generated, verdict, tuned, fits, timing, time.monotonic() - start)
    entries = [*tuned, *(entry for fit in fits for entry in fit.entries)]
    text = finished(with_table(generated, entries), record, origin_of(spec))
    ours = {"source": text, "sha256": text_hash(text)}
    run = [row.model_copy(update=ours) if row.contender == TRITON else row for row in run]
    return Outcome(text, record, run)


def _record(
    generated: Generated,
    verdict: Verdict,
    tuned: list[TunedKernel],
    fits: list[TargetFit],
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
            "generator": generated.generator,
            "kernels": verdict.kernels,
            "torch_ops": generated.torch_ops,
            "domain": generated.domain,
            "tuned": tuned,
            "targets": fits,
            "timed": timing is not None,
            "timing": timing,
            "recommendation": recommendation,
            "reason": reason,
            "seconds": seconds,
        }
    )
