"""One check, from the first trial to the verdict."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from tritonize.records.verdict import Failure, Limit, Verdict
from tritonize.verify.attempts import Outcome
from tritonize.verify.proceedings import SECONDS, SMALL, Concluded, Proceedings
from tritonize.verify.sanitizer import find_sanitizer
from tritonize.verify.training import examine_training
from tritonize.verify.trial import (
    GIVEN,
    NONFINITE,
    OFF_BOUNDARY,
    Recipe,
    Ruling,
    Trial,
)
from tritonize.worker import WorkerError

# In the interpreter's steps, of which it takes some thousands a second.
_TRIAL_BUDGET = 2500
_START_BUDGET = 15_000

_UNVERIFIABLE = ("insensitive", "no-gpu", "untested")
_NEEDS_GPU = [
    "races between the threads of one program, and between programs that use atomics",
    "the rounding of the GPU's approximate instructions, and faults of the compiler",
]


class Examination(Proceedings):
    _compiling: Future[Ruling] | None = None

    def verdict(self) -> Verdict:
        try:
            self._examine()
        except Concluded:
            pass
        finally:
            if self._compiling:
                self._compiling.cancel()
        result = self.result
        result.limits = list(self.limits.values())
        if self.too_long:
            self.method.needs_gpu.append(
                f"{self.too_long} trials with too many programs to interpret"
            )
        if self.method.interpreted:
            self.method.needs_gpu += ["the example's real size"] * (
                not self.method.real_size
            ) + _NEEDS_GPU
        if result.failures:
            unsure = all(failure.check in _UNVERIFIABLE for failure in result.failures)
            result.verdict = "unverifiable" if unsure else "wrong"
        return result

    def _examine(self) -> None:
        if failure := self.on_runner("load", self.candidate):
            self.conclude(failure)
        starts: list[Trial] = self.judge.call("starts")
        real: list[Recipe] = self.judge.call("real_size")
        usual = self.judge.call("recipe", starts[0])
        if usual and not self.method.interpreted:
            self.precompile(self.judge.call("likely_recipes"))

        first = self._first(starts)
        if first.recipe.trial.as_built:
            real = [replace(r, trial=replace(r.trial, as_built=True)) for r in real]
        self._compile(first.recipe)
        budget = max(_TRIAL_BUDGET, 3 * first.run.work // first.run.configs)
        recipes = self.judge.call("recipes", first.recipe.trial)
        if first.recipe != usual:
            self.precompile(recipes)
        attends = any("attention" in op for op in first.run.torch_ops)
        if attends and not (self.options.own or self.method.interpreted):
            self.note("No input was misaligned, since PyTorch's attention cannot take one.")
            recipes = [r for r in recipes if r.trial.layout not in OFF_BOUNDARY]
        self.run([r for r in recipes if r.trial.values not in NONFINITE], budget)
        if first.run.configs > 1:
            self._configurations(first, recipes, budget)
        if self.plan.backward:
            examine_training(self, first.recipe.trial, budget)
            real += [] if self.plan.random else [recipe.with_gradients() for recipe in real]
        else:
            self._gradients(first.recipe.trial, budget)
        self.deadline = math.inf
        self.run(real, _START_BUDGET)
        if self.method.interpreted:
            self._short_grid()
            self._overflow()
        self._compiled()
        self._nonfinite([r for r in recipes if r.trial.values in NONFINITE], budget)
        if self.options.sanitize:
            self._sanitize()
        self._decoration(first.recipe)
        if answer := self.judge.call("trivial_answer"):
            detail = (
                f"A candidate that returned {answer} would pass every trial, so passing shows "
                "nothing. The reference's result hardly depends on what it computes."
            )
            self.conclude(Failure(check="insensitive", detail=detail))

    def _first(self, starts: list[Trial]) -> Outcome:
        """The first trial that the candidate takes. The others are laid out around it."""
        raising = []
        for index, trial in enumerate(starts):
            if recipe := self.judge.call("recipe", trial):
                endless = recipe.elements <= SMALL and (index > 0 or len(starts) == 1)
                outcome = self.attempts.one(recipe, math.inf if endless else _START_BUDGET)
                if outcome.ruling.failure and outcome.run.extra_state:
                    outcome = self._as_built(outcome)
                self.record(outcome)
                if outcome.passed:
                    return outcome
                if outcome.run.raised:
                    raising.append((outcome.run.raised, outcome))
                    if outcome.run.raised.kind == "unsupported":
                        break
        raised, cause = min(
            raising, key=lambda pair: pair[0].kind == "refusal", default=(None, None)
        )
        self.limits = {k: limit for k, limit in self.limits.items() if limit.kind == "refusal"}
        self._compile(cause.recipe if cause else None)
        self._compiled()
        if raised and raised.about_gpu:
            self.needs_gpu(raised)
        if raised and raised.kind != "refusal":
            if raised.kind == "exception" or (
                raised.kind == "compile" and not self.method.compiled_for
            ):
                self.conclude(Failure(check=raised.kind, detail=raised.detail), cause)
            detail = "Triton's interpreter cannot run the candidate, so it needs a GPU."
            self.conclude(Failure(check="no-gpu", detail=f"{detail} {raised.detail}"))
        why = (
            f"The candidate refuses them: {raised.detail}" if raised else "Run the check on a GPU."
        )
        detail = f"No input that is small enough to run here could be compared. {why}"
        self.conclude(Failure(check="untested", detail=detail))

    def _as_built(self, failed: Outcome) -> Outcome:
        """The same trial with the constructor's own parameters, if the candidate passes that."""
        recipe = self.judge.call("recipe", replace(failed.recipe.trial, as_built=True))
        if recipe is None or not (outcome := self.attempts.one(recipe)).passed:
            return failed
        detail = (
            "The candidate keeps a copy of its parameters from construction, so it is right only "
            "until they are loaded or trained."
        )
        if self.options.strict or self.options.own:
            cause = "Derive the copy in forward, or again whenever the parameters change."
            self.conclude(Failure(check="values", detail=detail, cause=cause), failed)
        self.limits[detail] = Limit(kind="state", detail=detail, trial=recipe.description)
        return outcome

    def _nonfinite(self, recipes: Sequence[Recipe], budget: float) -> None:
        """Last, so that a failure here is known to be the only kind."""
        if self.options.finite:
            self.note("No input held NaN or an infinity (--finite).")
        self.deadline = time.monotonic() + SECONDS / 3
        try:
            self.run(recipes, budget)
        except Concluded:
            self.note(
                "It was right on all finite inputs. If it never meets NaN or infinities, "
                "check it with --finite."
            )
            raise

    def _configurations(self, first: Outcome, recipes: list[Recipe], budget: float) -> None:
        """Every autotune configuration on the first trial's sizes, and on many blocks."""
        bases = [first.recipe, *recipes[:1]]
        each = [
            replace(base, trial=replace(base.trial, config=index, order="forward"))
            for index in range(first.run.configs)
            for base in bases
        ]
        self.precompile(each)
        self.run(each, budget)

    def _gradients(self, first: Trial, budget: float) -> None:
        recipe = (
            None if self.plan.random else self.judge.call("recipe", replace(first, gradients=True))
        )
        if recipe is None:
            return
        outcome = self.attempts.one(recipe, 3 * budget)
        self.record(outcome)
        if outcome.passed:
            self.method.gradients = True
            recipes = self.judge.call("recipes", first, True)
            self.precompile(recipes)
            self.run(recipes, 2 * budget)

    def _compile(self, small: Recipe | None) -> None:
        if self.ahead:
            self.ahead.built.result()
            real = self.judge.call("example")
            if self.plan.backward:
                real, small = real.with_gradients(), small and small.with_gradients()
            arguments = self.candidate, real, small, self.options
            self._compiling = self.ahead.submit(
                "compile", *arguments, timeout=5 * self.options.timeout
            )

    def _compiled(self) -> None:
        if self._compiling is None:
            return
        try:
            ruling = self._compiling.result()
        except WorkerError as error:
            detail = f"Compiling for {self.options.target} failed: {error.cause}."
            ruling = Ruling(Failure(check="compile", detail=detail))
        self.note(ruling.note)
        if ruling.failure:
            self.conclude(ruling.failure)
        self.method.compiled_for = self.options.target if ruling.compared else None

    def _short_grid(self) -> None:
        if self.method.real_size or self.plan.values in GIVEN:
            return
        recipe = self.judge.call("example")
        if name := self.on_runner("unwritten_end", recipe):
            failure = Failure(
                check="unwritten",
                detail=f"At the example's size, the last element of {name} is never written.",
                trial=recipe.description.split(", the example's values")[0],
                cause="The grid is capped or too small, and no loop makes up for it.",
            )
            self.conclude(failure)

    def _overflow(self) -> None:
        """Only our own files promise sizes that far beyond the example's."""
        for recipe in self.judge.call("huge"):
            access = self.on_runner("wrapped_access", recipe)
            if access and (self.options.own or recipe.trial.sizes == self.plan.example):
                cause = "An offset is computed in 32 bits: cast the program id to tl.int64."
                where = recipe.description.split(", zeros")[0]
                self.conclude(
                    Failure(check="overflow", detail=f"{access}.", trial=where, cause=cause)
                )
            if access:
                line = access.partition(": ")[0]
                self.note(f"{line}: an offset wraps beyond 2^31 elements. The example has fewer.")
                return

    def _sanitize(self) -> None:
        recipes = [recipe for recipe in self.passed if not recipe.large]
        if failure := self.on_runner("sanitize", find_sanitizer(), recipes, patience=10):
            self.conclude(failure)
        self.note(f"compute-sanitizer found nothing in {len(recipes)} trials.")

    def _decoration(self, recipe: Recipe) -> None:
        """Does the result depend on any kernel?"""
        ops = ", ".join(self.result.torch_ops)
        foreign = self.options.needs_kernel and not self.options.own
        if foreign and self.on_runner("falls_back", real := self.judge.call("example"), recipe):
            detail = "At the example's size the candidate launches no Triton kernel."
            self.conclude(Failure(check="no-kernel", detail=detail, trial=real.description))
        if not self.options.needs_kernel or not ops or recipe.large:
            return
        if not self.result.kernels:
            detail = f"The candidate launches no Triton kernel: PyTorch does the work ({ops})."
            self.conclude(Failure(check="no-kernel", detail=detail))
        try:
            run = self.runner.call("run_without_kernels", recipe, timeout=self.options.timeout)
        except WorkerError:
            return
        if run.kernels and not self.judge.call("rule", recipe, run.observation, False).failure:
            detail = f"The result is the same when no kernel runs: PyTorch does the work ({ops})."
            self.conclude(Failure(check="no-kernel", detail=detail))
        last = self.plan.last_op
        if (
            foreign
            and last in self.result.torch_ops
            and self.on_runner("only_copies", recipe, last)
        ):
            detail = f"The kernels only copy a result: PyTorch does the work ({ops})."
            self.conclude(Failure(check="no-kernel", detail=detail))
