"""The main job, driven from a process that need not import torch."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from tritonize.cores import has_spare_cores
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
    Rival,
    TableEntry,
    TargetFit,
    TunedKernel,
)
from tritonize.records.timing import TRITON, Timing
from tritonize.records.verdict import Verdict
from tritonize.search.fitting import Fitter, as_on, awaited, for_every_size
from tritonize.search.generators import Generators
from tritonize.search.outcome import Outcome, origin_of
from tritonize.search.racing import Race
from tritonize.search.routes import Entrant, entrants_of, in_order, require_route, rivals_of
from tritonize.search.writing import finished, stored_by_content, with_table
from tritonize.targets import target_named
from tritonize.verify.checker import Checker
from tritonize.worker import Worker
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
    route: str | None = None,
    port: bool = True,
) -> Outcome:
    """Find the best file that the generators can write.

    Given `options`, the contest is run by them, and leaves records whatever the verdict.
    `route` is one of `ROUTES`; without it, the fastest of the compiler's files is kept.
    Without `port` it is compiled for other GPUs only if it does not fit this one.
    """
    require_route(route, not generators or generators.ours)
    ours = functools.partial(
        _compiled, spec, isolate, target, seed, progress, alone, env, options, route, port
    )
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


class _Gate:
    """`alone`, with a count of the time that was lost in getting in and out."""

    def __init__(self, alone: Alone) -> None:
        self._alone, self.shared = alone, alone is not contextlib.nullcontext
        self.waited = 0.0

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        arrived, inside = time.monotonic(), 0.0
        try:
            with self._alone():
                entered = time.monotonic()
                try:
                    yield
                finally:
                    inside = time.monotonic() - entered
        finally:
            self.waited += (time.monotonic() - arrived - inside) * self.shared


@dataclass(frozen=True)
class _Checked:
    """One of the compiler's files, after its last check."""

    generated: Generated
    candidate: CandidateSpec
    verdict: Verdict
    tuned: list[TunedKernel]
    fits: list[TargetFit]


def _compiled(
    spec: ProblemSpec,
    isolate: bool,
    target: str,
    seed: int,
    progress: Callable[[str], None],
    alone: Alone,
    env: Mapping[str, str] | None,
    options: BenchOptions | None,
    route: str | None,
    port: bool,
) -> Outcome:
    """Compile, race and tune, check, port and time. The slow preparations all start at once."""
    start, env, gate = time.monotonic(), dict(env or {}), _Gate(alone)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-")))
        bench = stack.enter_context(Worker(WORKER_ENV | env if isolate else {}, isolate))
        bench.preload(_WORKBENCH)
        progress("Compiling")
        compiling = bench.submit(f"{_WORKBENCH}:compile_problem", spec, timeout=_COMPILE_SECONDS)
        gpu = gpu_is_likely() if isolate else compiling.result()[1]
        referee, contest = None, options or BenchOptions(seed=seed, seconds=_CONTEST_SECONDS)
        if gpu or options:
            referee = stack.enter_context(Referee(spec, contest, isolate, env))
        checker = stack.enter_context(Checker(spec, gpu, isolate, env=env))
        searching = stack.enter_context(contextlib.ExitStack())  # It ends before the contest.
        # It only imports, and is done before the referee, which imports as much and compiles.
        porter = searching.enter_context(Porter(env)) if gpu and port else None
        files, found_gpu = compiling.result()
        if found_gpu != gpu:
            checker.close()
            gpu = found_gpu
            checker = stack.enter_context(Checker(spec, gpu, isolate, env=env))
            if gpu and not referee:
                referee = stack.enter_context(Referee(spec, contest, isolate, env))

        entrants = entrants_of(files, route)
        running = [entrant for entrant in entrants if not entrant.left_out]
        here = target_named(target).name
        if gpu and any(entrant.generated.kernels for entrant in running):
            here = bench.call(f"{_WORKBENCH}:architecture")
        fittings: dict[Entrant, Future[list[TargetFit]]] = {}

        @functools.cache
        def fitter() -> Fitter:
            own = porter or (Porter(env) if gpu or not isolate else None)
            return searching.enter_context(Fitter(folder, bench, own))

        def fit(entrant: Entrant, wanted: bool) -> Future[list[TargetFit]] | None:
            if wanted and entrant.generated.kernels and entrant not in fittings:
                fittings[entrant] = fitter().submit(spec, entrant.generated)
            return fittings.get(entrant)

        def settle() -> None:
            if gate.shared or len(running) > 1:
                checker.settle()  # Its judge runs the reference on the GPU.
            if referee and gate.shared:
                referee.settle()  # The gate takes this task for idle while it waits.
                for fitting in fittings.values():
                    awaited(fitting)

        race = searching.enter_context(contextlib.closing(Race(spec, bench, settle, gate.alone)))

        def tune(some: Sequence[Entrant], entries: list[TableEntry]) -> None:
            """If the kernels are at fault, the checker says how."""
            if gpu and (len(some) > 1 or some[0].generated.kernels):
                progress(f"Timing {len(some)} routes, and tuning" if len(some) > 1 else "Tuning")
                race.run(
                    {x: stored_by_content(folder, with_table(x.generated, entries)) for x in some}
                )

        def check(entrant: Entrant, mending: list[TableEntry]) -> tuple[CandidateSpec, Verdict]:
            generated, entries = entrant.generated, [*(entrant.tuned or []), *mending]
            which = f" ({generated.route})" * (len(running) > 1)
            progress(("Checking" if gpu else "Checking in Triton's interpreter") + which)
            source = with_table(generated, entries)
            if entries and not gpu:
                source = as_on(here, source, generated)
            file = CandidateSpec(stored_by_content(folder, source), generated.name)
            entrant.verdict = checker.check(
                file,
                own=True,
                needs_kernel=False,
                seed=seed,
                target=target,
                timeout=contest.timeout,
            )
            return file, entrant.verdict

        def finish(entrant: Entrant) -> _Checked:
            if entrant.tuned is None:
                tune([entrant], [])
            fit(entrant, port)
            candidate, verdict = check(entrant, [])
            # Defaults nearly always fit, so the first check does not wait to hear that they do.
            may_not_fit = any(failure.check == "compile" for failure in verdict.failures)
            fitting, fits = fit(entrant, may_not_fit), []
            if fitting and (verdict.correct or may_not_fit):
                progress("Compiling for other GPUs" if verdict.correct else f"Fitting to {here}")
                fits = awaited(fitting)
            if mending := [] if verdict.correct else for_every_size(fits, here):
                tune([entrant], mending)
                candidate, verdict = check(entrant, mending)
            # What passed here fits, and any other entry would change what was checked.
            evidence: Evidence = "measured" if gpu else "compiled only"
            checked = TargetFit(target=here, fits=True, evidence=evidence, entries=mending)
            fits = [checked if x.target == here and (gpu or mending) else x for x in fits]
            fits = fits if verdict.correct else []
            return _Checked(entrant.generated, candidate, verdict, entrant.tuned or [], fits)

        with searching:
            likeliest = running[0].generated
            if gpu and isolate and likeliest.kernels and not gate.shared and has_spare_cores():
                path = stored_by_content(folder, with_table(likeliest, []))
                checker.foresee(CandidateSpec(path, likeliest.name), seed)
            if len(running) > 1:
                tune(running, [])
            else:
                fit(running[0], port)  # With no winner to wait for, it goes beside tuning too.
            tried: list[_Checked] = []
            for entrant in in_order(running):
                tried.append(finish(entrant))
                if tried[-1].verdict.correct:
                    break
        kept = tried[-1] if tried[-1].verdict.correct else tried[0]
        generated, verdict = kept.generated, kept.verdict
        rivals = rivals_of(entrants, race.failure if gpu else "there is no GPU here")
        run: list[Measurement] = []
        if referee and (options or (gpu and verdict.correct)):
            if gpu:
                progress("Timing beside eager and torch.compile")
            known = checked_fields(verdict, referee.options) | {"torch_ops": generated.torch_ops}
            # By these a suite knows to try again with the device to itself.
            troubles = [race.failure, *(rival.detail for rival in rivals if rival.fate == "failed")]
            known["notes"] += [f"Not all routes ran: {x}" for x in troubles if rivals and x]
            contenders = {} if "gap" in known else {TRITON: kept.candidate}
            run = referee.measure(contenders, {TRITON: known}, gate.alone)
        timing = timing_of(run) if gpu and run and verdict.correct else None
        record = _record(kept, rivals, timing, time.monotonic() - start, gate.waited)
    entries = [*kept.tuned, *(entry for target_fit in kept.fits for entry in target_fit.entries)]
    text = finished(with_table(generated, entries), record, origin_of(spec))
    ours = {"source": text, "sha256": text_hash(text)}
    run = [row.model_copy(update=ours) if row.contender == TRITON else row for row in run]
    return Outcome(text, record, run)


def _record(
    kept: _Checked, rivals: list[Rival], timing: Timing | None, seconds: float, waited: float
) -> Optimization:
    generated, verdict = kept.generated, kept.verdict
    recommendation, reason = "untimed", "There is no GPU here, so nothing was timed or tuned."
    if not verdict.correct:
        recommendation, reason = "keep-pytorch", "The generated file did not pass the check."
    elif not generated.kernels and not (timing and rivals):  # A better layout needs no kernel.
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
            "tuned": kept.tuned,
            "targets": kept.fits,
            "timed": timing is not None,
            "timing": timing,
            "recommendation": recommendation,
            "reason": reason,
            "seconds": seconds,
            "waited_seconds": waited,
            "route": generated.route,
            "rivals": rivals,
        }
    )
