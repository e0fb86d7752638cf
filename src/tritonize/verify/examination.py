"""One check, from the first trial to the verdict."""

import math
import re
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NoReturn

from tritonize.records.generated import STRIDES_MATTER
from tritonize.records.verdict import Check, Failure, Limit, Method, Verdict
from tritonize.verify.attempts import Attempts, Outcome, death
from tritonize.verify.sanitizer import find_sanitizer
from tritonize.verify.shrinking import shrunk
from tritonize.verify.trial import (
    NONFINITE,
    Candidate,
    Options,
    Plan,
    Raised,
    Recipe,
    Ruling,
    Trial,
)
from tritonize.worker import WorkerError
from tritonize.worker.remote import Remote

# In the interpreter's steps, of which it takes some thousands a second.
_TRIAL_BUDGET = 2500
_START_BUDGET = 15_000
_SMALL = 4096
"""A first trial of at most this many elements has no budget: if it does not end, it hangs."""
_SECONDS = 90.0
"""After this long the remaining small trials are left out, and the verdict says so."""

_UNVERIFIABLE = ("insensitive", "no-gpu", "untested")
_NEEDS_GPU = [
    "races between the threads of one program, and between programs that use atomics",
    "the rounding of the GPU's approximate instructions, and faults of the compiler",
]


class _Concluded(Exception):
    """A failure has been recorded, and nothing more need run."""


def _kind_of(detail: str) -> str:
    """The same for messages that differ only in their numbers."""
    return re.sub(r"\d+", "", detail)


class Examination:
    def __init__(
        self,
        judge: Remote,
        runner: Remote,
        ahead: Remote | None,
        candidate: Candidate,
        options: Options,
    ) -> None:
        self.judge, self.runner, self.ahead = judge, runner, ahead
        self.candidate, self.options = candidate, options
        self.attempts = Attempts(judge, runner, options.timeout)
        judge.call("begin", options)
        self.plan: Plan = judge.call("plan")
        self.method = Method(
            device=judge.call("device_name"), seed=options.seed, random=self.plan.random
        )
        self.method.notes += self.plan.notes
        self.method.mode, self.method.backward = self.plan.mode, self.plan.backward
        if options.rtol is not None or options.atol is not None:
            self.method.tolerance = f"given: rtol={options.rtol or 0:g}, atol={options.atol or 0:g}"
        self.result = Verdict(verdict="correct", method=self.method)
        self.deadline = time.monotonic() + _SECONDS
        self._limits: dict[str, Limit] = {}
        self._passed: list[Recipe] = []
        self._too_long = 0
        self._compiling: Future[Ruling] | None = None

    def verdict(self) -> Verdict:
        try:
            self._examine()
        except _Concluded:
            pass
        finally:
            if self._compiling:
                self._compiling.cancel()
        result = self.result
        result.limits = list(self._limits.values())
        if self._too_long:
            self.method.needs_gpu.append(
                f"{self._too_long} trials with too many programs to interpret"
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
        if failure := self._on_runner("load", self.candidate):
            self._conclude(failure)
        sizes = [self.plan.example] if self.options.exact_shapes else self.plan.starts
        starts = [
            Trial(start, self.plan.values, seed=self.options.seed, config=None) for start in sizes
        ]
        real: list[Recipe] = self.judge.call("real_size")
        usual = self.judge.call("recipe", starts[0])
        if usual and not self.method.interpreted:
            ahead = [*real, usual, *self.judge.call("recipes", usual.trial)]
            self._precompile(
                [*ahead, *map(self._with_gradients, [*real, usual] * self.plan.backward)]
            )

        first = self._first(starts)
        if first.recipe.trial.as_built:
            real = [replace(r, trial=replace(r.trial, as_built=True)) for r in real]
        self._compile(first.recipe)
        budget = max(_TRIAL_BUDGET, 3 * first.run.work // first.run.configs)
        recipes = self.judge.call("recipes", first.recipe.trial)
        if first.recipe != usual:
            self._precompile(recipes)
        self._run([r for r in recipes if r.trial.values not in NONFINITE], budget)
        if first.run.configs > 1:
            self._configurations(first, recipes, budget)
        if self.plan.backward:
            self._training(first.recipe.trial, budget)
            real += [] if self.plan.random else map(self._with_gradients, list(real))
        else:
            self._gradients(first.recipe.trial, budget)
        self.deadline = math.inf
        self._run(real, _START_BUDGET)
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
            self._conclude(Failure(check="insensitive", detail=detail))

    def _first(self, starts: list[Trial]) -> Outcome:
        """The first trial that the candidate takes. The others are laid out around it."""
        raising = []
        for index, trial in enumerate(starts):
            if recipe := self.judge.call("recipe", trial):
                endless = recipe.elements <= _SMALL and (index > 0 or len(starts) == 1)
                outcome = self.attempts.one(recipe, math.inf if endless else _START_BUDGET)
                if outcome.ruling.failure and outcome.run.extra_state:
                    outcome = self._as_built(outcome)
                self._record(outcome)
                if outcome.passed:
                    return outcome
                if outcome.run.raised:
                    raising.append((outcome.run.raised, outcome))
                    if outcome.run.raised.kind == "unsupported":
                        break
        raised, cause = min(
            raising, key=lambda pair: pair[0].kind == "refusal", default=(None, None)
        )
        self._limits = {k: limit for k, limit in self._limits.items() if limit.kind == "refusal"}
        self._compile(cause.recipe if cause else None)
        self._compiled()
        if raised and raised.about_gpu:
            self._needs_gpu(raised)
        if raised and raised.kind != "refusal":
            if raised.kind == "exception" or (
                raised.kind == "compile" and not self.method.compiled_for
            ):
                self._conclude(Failure(check=raised.kind, detail=raised.detail), cause)
            detail = "Triton's interpreter cannot run the candidate, so it needs a GPU."
            self._conclude(Failure(check="no-gpu", detail=f"{detail} {raised.detail}"))
        why = (
            f"The candidate refuses them: {raised.detail}" if raised else "Run the check on a GPU."
        )
        detail = f"No input that is small enough to run here could be compared. {why}"
        self._conclude(Failure(check="untested", detail=detail))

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
            self._conclude(Failure(check="values", detail=detail, cause=cause), failed)
        self._limits[detail] = Limit(kind="state", detail=detail, trial=recipe.description)
        return outcome

    def _run(self, recipes: Sequence[Recipe], budget: float) -> None:
        # Other values on a long axis are worth less than the long axis itself.
        sizes = [recipe.trial.sizes for recipe in recipes]
        again = [
            (recipes[i].trial.values in NONFINITE or (n in sizes[1:i] and n != sizes[0]))
            and n != self._passed[0].trial.sizes
            and max(n, default=0) > _SMALL
            for i, n in enumerate(sizes)
        ]
        budgets = [budget / 3 if repeated else budget for repeated in again]
        for done, outcome in enumerate(self.attempts.each(recipes, budgets), 1):
            trial = outcome.recipe.trial
            if outcome.run.too_long and outcome.recipe.elements <= 64 and trial.order == "forward":
                outcome = self.attempts.one(outcome.recipe)  # That is no honest work: let it hang.
            self._record(outcome)
            if time.monotonic() > self.deadline and done < len(recipes):
                self._note(f"{len(recipes) - done} trials were left out for lack of time.")
                return

    def _nonfinite(self, recipes: Sequence[Recipe], budget: float) -> None:
        """Last, so that a failure here is known to be the only kind."""
        if self.options.finite:
            self._note("No input held NaN or an infinity (--finite).")
        self.deadline = time.monotonic() + _SECONDS / 3
        try:
            self._run(recipes, budget)
        except _Concluded:
            self._note(
                "It was right on all finite inputs. If it never meets NaN or infinities, "
                "check it with --finite."
            )
            raise

    def _precompile(self, recipes: Sequence[Recipe]) -> None:
        if not self.method.interpreted:
            # Our own files do not hang here, but an FFT has dozens of slow kernels to compile.
            start = time.monotonic()
            self._on_runner("precompile", recipes, patience=10 if self.options.own else 2)
            self.deadline += time.monotonic() - start

    def _configurations(self, first: Outcome, recipes: list[Recipe], budget: float) -> None:
        """Every autotune configuration on the first trial's sizes, and on many blocks."""
        bases = [first.recipe, *recipes[:1]]
        each = [
            replace(base, trial=replace(base.trial, config=index, order="forward"))
            for index in range(first.run.configs)
            for base in bases
        ]
        self._precompile(each)
        self._run(each, budget)

    def _gradients(self, first: Trial, budget: float) -> None:
        recipe = (
            None if self.plan.random else self.judge.call("recipe", replace(first, gradients=True))
        )
        if recipe is None:
            return
        outcome = self.attempts.one(recipe, 3 * budget)
        self._record(outcome)
        if outcome.passed:
            self.method.gradients = True
            recipes = self.judge.call("recipes", first, True)
            self._precompile(recipes)
            self._run(recipes, 2 * budget)

    def _training(self, first: Trial, budget: float) -> None:
        """Under `--backward`: gradients are required, and in both modes of a module."""
        self._required(first, budget, self.plan.random, thorough=True)
        if not self.plan.mode:
            return
        other = replace(first, other_mode=True, draws=1)
        if (recipe := self.judge.call("recipe", other)) is None:
            self._note(f"The reference runs only in {self.plan.mode} mode.")
            return
        self._must_pass(self.attempts.one(recipe, 3 * budget), "the module's other mode")
        if self.plan.other_random:
            self._run(self.judge.call("recipes", other)[:4], budget)
        self._required(other, budget, self.plan.other_random, self.plan.mode_matters)
        self.method.both_modes = True

    def _required(self, first: Trial, budget: float, random: bool, thorough: bool) -> None:
        first = replace(first, draws=1)
        if (recipe := self.judge.call("recipe", replace(first, gradients=True))) is None:
            detail = "The reference has no gradients on any input that the candidate takes."
            self._conclude(Failure(check="untested", detail=detail))
        if random:
            return self._consistent(recipe)
        self._must_pass(self.attempts.one(recipe, 5 * budget), "the backward pass")
        self.method.gradients = True
        if thorough:
            recipes = self.judge.call("recipes", first, True)
            self._precompile(recipes)
            self.deadline = time.monotonic() + _SECONDS
            self._run(recipes, 2 * budget)

    def _consistent(self, recipe: Recipe) -> None:
        decidable = self.judge.call("decidable", recipe)
        names = [name for name, clear in decidable.items() if clear]
        run = self._on_runner("inconsistency", recipe, names, patience=3)
        if run.failure:
            run.failure.trial = recipe.description
            self._conclude(run.failure)
        if run.raised:
            self._must_pass(Outcome(recipe, run, Ruling(compared=False)), "the backward pass")
        names = [] if run.skipped else names
        if names:
            self.method.gradients = True
            self._note(
                "Where the reference is random, gradients were only held against the candidate's "
                "own forward pass, under one seed."
            )
        if rest := [name for name in decidable if name not in names]:
            why = run.skipped or "finite differences cannot decide them"
            self._note(
                f"Where the reference is random, the gradients of {', '.join(rest)} were not "
                f"checked: {why}."
            )

    def _must_pass(self, outcome: Outcome, what: str) -> None:
        """On an input that the candidate has taken, an exception is no mere limit."""
        if raised := outcome.run.raised:
            if raised.kind == "unsupported":
                detail = f"Triton's interpreter cannot run {what}, so it needs a GPU."
                self._conclude(Failure(check="no-gpu", detail=f"{detail} {raised.detail}"))
            check: Check = "gradient" if outcome.recipe.trial.gradients else raised.kind
            detail = f"The candidate raises in {what}. {raised.detail}"
            self._conclude(Failure(check=check, detail=detail), outcome)
        self._record(outcome)
        if not outcome.passed:
            self._conclude(Failure(check="untested", detail=f"No trial of {what} could be run."))

    @staticmethod
    def _with_gradients(recipe: Recipe) -> Recipe:
        return replace(recipe, trial=replace(recipe.trial, gradients=True, draws=1))

    def _compile(self, small: Recipe | None) -> None:
        if self.ahead:
            self.ahead.built.result()
            real = self.judge.call("example")
            if self.plan.backward:
                real, small = self._with_gradients(real), small and self._with_gradients(small)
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
        self._note(ruling.note)
        if ruling.failure:
            self._conclude(ruling.failure)
        self.method.compiled_for = self.options.target if ruling.compared else None

    def _short_grid(self) -> None:
        if self.method.real_size or self.plan.values in ("example", "make_inputs"):
            return
        recipe = self.judge.call("example")
        if name := self._on_runner("unwritten_end", recipe):
            failure = Failure(
                check="unwritten",
                detail=f"At the example's size, the last element of {name} is never written.",
                trial=recipe.description.split(", the example's values")[0],
                cause="The grid is capped or too small, and no loop makes up for it.",
            )
            self._conclude(failure)

    def _overflow(self) -> None:
        """Only our own files promise sizes that far beyond the example's."""
        for recipe in self.judge.call("huge"):
            access = self._on_runner("wrapped_access", recipe)
            if access and (self.options.own or recipe.trial.sizes == self.plan.example):
                cause = "An offset is computed in 32 bits: cast the program id to tl.int64."
                where = recipe.description.split(", zeros")[0]
                self._conclude(
                    Failure(check="overflow", detail=f"{access}.", trial=where, cause=cause)
                )
            if access:
                line = access.partition(": ")[0]
                self._note(f"{line}: an offset wraps beyond 2^31 elements. The example has fewer.")
                return

    def _sanitize(self) -> None:
        recipes = [recipe for recipe in self._passed if not recipe.large]
        if failure := self._on_runner("sanitize", find_sanitizer(), recipes, patience=10):
            self._conclude(failure)
        self._note(f"compute-sanitizer found nothing in {len(recipes)} trials.")

    def _on_runner(self, method: str, *args: Any, patience: float = 1) -> Any:
        try:
            return self.runner.call(method, *args, timeout=patience * self.options.timeout)
        except WorkerError as error:
            self._conclude(death(error))

    def _decoration(self, recipe: Recipe) -> None:
        """Does the result depend on any kernel?"""
        ops = ", ".join(self.result.torch_ops)
        foreign = self.options.needs_kernel and not self.options.own
        if foreign and self._on_runner("falls_back", real := self.judge.call("example"), recipe):
            detail = "At the example's size the candidate launches no Triton kernel."
            self._conclude(Failure(check="no-kernel", detail=detail, trial=real.description))
        if not self.options.needs_kernel or not ops or recipe.large:
            return
        if not self.result.kernels:
            detail = f"The candidate launches no Triton kernel: PyTorch does the work ({ops})."
            self._conclude(Failure(check="no-kernel", detail=detail))
        try:
            run = self.runner.call("run_without_kernels", recipe, timeout=self.options.timeout)
        except WorkerError:
            return
        if run.kernels and not self.judge.call("rule", recipe, run.observation, False).failure:
            detail = f"The result is the same when no kernel runs: PyTorch does the work ({ops})."
            self._conclude(Failure(check="no-kernel", detail=detail))
        last = self.plan.last_op
        if (
            foreign
            and last in self.result.torch_ops
            and self._on_runner("only_copies", recipe, last)
        ):
            detail = f"The kernels only copy a result: PyTorch does the work ({ops})."
            self._conclude(Failure(check="no-kernel", detail=detail))

    def _record(self, outcome: Outcome) -> None:
        run, trial, result = outcome.run, outcome.recipe.trial, self.result
        result.kernels = list(dict.fromkeys([*result.kernels, *run.kernels]))
        tuning = trial.config is None and run.configs > 1  # The autotuner makes copies of its own.
        if trial.layout == "example" and not (trial.gradients or tuning or 0 in trial.sizes):
            result.torch_ops = list(dict.fromkeys([*result.torch_ops, *run.torch_ops]))
        self._note(outcome.ruling.note)
        self._note(run.skipped and f"{run.skipped}.")
        self._too_long += run.too_long
        if outcome.ruling.compared:
            self.method.trials += 1
            self.method.real_size |= (
                trial.sizes == self.plan.example and trial.values != "make_inputs"
            )
        if outcome.failure:
            failure = outcome.failure
            if self.options.shrink and not run.fatal:
                outcome, failure = shrunk(outcome, self.attempts, self.plan)
            self._conclude(failure, outcome)
        if outcome.passed:
            self.method.worst_score = max(self.method.worst_score, outcome.ruling.score)
            self._passed.append(outcome.recipe)
        if run.raised:
            self._raised(outcome)

    def _raised(self, outcome: Outcome) -> None:
        raised, trial = outcome.run.raised, outcome.recipe.trial
        assert raised is not None
        if raised.kind == "unsupported":
            self._note(f"The interpreter could not run some trials: {raised.detail}")
            return
        as_example = trial.sizes == self.plan.example and trial.layout == "example"
        # Whether a kernel compiles is for the compiler to say, and not for the interpreter.
        if trial.other_scalars or trial.gradients or (self.ahead and raised.kind == "compile"):
            as_example = False
        if self.options.own:
            taken = {self.plan.example, *(recipe.trial.sizes for recipe in self._passed)}
            strides = trial.layout != "example" and STRIDES_MATTER in raised.detail
            excused = raised.stated and (trial.other_scalars or strides or trial.sizes not in taken)
        else:
            excused = not (self.options.strict or as_example)
            excused &= not trial.gradients or self.method.gradients or raised.kind == "refusal"
        if not excused:
            if raised.about_gpu and not self._passed:
                self._needs_gpu(raised)
            check: Check = raised.kind
            self._conclude(Failure(check=check, detail=raised.detail), outcome)
        detail = raised.detail
        if raised.kind == "compile" and "\n" in detail:
            lines = [line.strip() for line in detail.splitlines() if line.strip(" ^.")]
            detail = ": ".join([*outcome.run.kernels[-1:], lines[-1]])
        limit = Limit(kind=raised.kind, detail=detail, trial=outcome.recipe.description, count=0)
        self._limits.setdefault(_kind_of(raised.detail), limit).count += 1

    def _needs_gpu(self, raised: Raised) -> NoReturn:
        detail = f"The candidate seems to need a GPU. {raised.detail}"
        self._conclude(Failure(check="no-gpu", detail=detail))

    def _note(self, note: str) -> None:
        if note and note not in self.method.notes:
            self.method.notes.append(note)

    def _conclude(self, failure: Failure, outcome: Outcome | None = None) -> NoReturn:
        if outcome:
            failure.trial = outcome.recipe.description
            recipe = outcome.recipe
            if outcome.run.configs == 1:
                recipe = replace(recipe, trial=replace(recipe.trial, config=0))
            failure.repro = self.judge.call("repro", recipe, self.candidate, failure)
        said = _kind_of(failure.detail)
        self._limits = {key: limit for key, limit in self._limits.items() if key not in said}
        self.result.failures.append(failure)
        raise _Concluded
