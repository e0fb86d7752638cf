"""Run trials, and enter what comes of them in the verdict."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tritonize.records.generated import DATA_DECIDES, STRIDES_MATTER
from tritonize.records.verdict import Check, Failure, Limit, Method, Verdict
from tritonize.verify.attempts import Attempts, Outcome, death
from tritonize.verify.shrinking import shrunk
from tritonize.verify.trial import (
    GIVEN,
    NONFINITE,
    Candidate,
    Options,
    Plan,
    Raised,
    Recipe,
)
from tritonize.worker import WorkerError
from tritonize.worker.remote import Remote

SMALL = 4096
"""A first trial of at most this many elements has no budget: if it does not end, it hangs."""
SECONDS = 90.0
"""After this long the remaining small trials are left out, and the verdict says so."""


class Concluded(Exception):
    """A failure has been recorded, and nothing more need run."""


def _kind_of(detail: str) -> str:
    """The same for messages that differ only in their numbers."""
    return re.sub(r"\d+", "", detail)


class Proceedings:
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
        self.deadline = time.monotonic() + SECONDS
        self.limits: dict[str, Limit] = {}
        self.passed: list[Recipe] = []
        self.too_long = 0

    def run(self, recipes: Sequence[Recipe], budget: float) -> None:
        # Other values on a long axis are worth less than the long axis itself.
        sizes = [recipe.trial.sizes for recipe in recipes]
        again = [
            (recipes[i].trial.values in NONFINITE or (n in sizes[1:i] and n != sizes[0]))
            and n != self.passed[0].trial.sizes
            and max(n, default=0) > SMALL
            for i, n in enumerate(sizes)
        ]
        budgets = [budget / 3 if repeated else budget for repeated in again]
        for done, outcome in enumerate(self.attempts.each(recipes, budgets), 1):
            trial = outcome.recipe.trial
            if outcome.run.too_long and outcome.recipe.elements <= 64 and trial.order == "forward":
                outcome = self.attempts.one(outcome.recipe)  # That is no honest work: let it hang.
            self.record(outcome)
            if time.monotonic() > self.deadline and done < len(recipes):
                self.note(f"{len(recipes) - done} trials were left out for lack of time.")
                return

    def precompile(self, recipes: Sequence[Recipe]) -> None:
        if not self.method.interpreted:
            # Our own files do not hang here, but an FFT has dozens of slow kernels to compile.
            start = time.monotonic()
            patience = 10 if self.options.own else 2
            self.on_runner("precompile", self.candidate, recipes, patience=patience)
            self.deadline += time.monotonic() - start

    def on_runner(self, method: str, *args: Any, patience: float = 1) -> Any:
        try:
            return self.runner.call(method, *args, timeout=patience * self.options.timeout)
        except WorkerError as error:
            self.conclude(death(error))

    def record(self, outcome: Outcome) -> None:
        run, trial, result = outcome.run, outcome.recipe.trial, self.result
        result.kernels = list(dict.fromkeys([*result.kernels, *run.kernels]))
        tuning = trial.config is None and run.configs > 1  # The autotuner makes copies of its own.
        if trial.layout == "example" and not (trial.gradients or tuning or 0 in trial.sizes):
            result.torch_ops = list(dict.fromkeys([*result.torch_ops, *run.torch_ops]))
        self.note(outcome.ruling.note)
        self.note(run.skipped and f"{run.skipped}.")
        self.too_long += run.too_long
        if outcome.ruling.compared:
            self.method.trials += 1
            self.method.real_size |= (
                trial.sizes == self.plan.example and trial.values != "make_inputs"
            )
        if outcome.failure:
            failure = outcome.failure
            if self.options.shrink and not run.fatal:
                outcome, failure = shrunk(outcome, self.attempts, self.plan)
            self.conclude(failure, outcome)
        if outcome.passed:
            self.method.worst_score = max(self.method.worst_score, outcome.ruling.score)
            self.passed.append(outcome.recipe)
        if run.raised:
            self._raised(outcome)

    def _raised(self, outcome: Outcome) -> None:
        raised, trial = outcome.run.raised, outcome.recipe.trial
        assert raised is not None
        if raised.kind == "unsupported":
            self.note(f"The interpreter could not run some trials: {raised.detail}")
            return
        as_example = trial.sizes == self.plan.example and trial.layout == "example"
        # Whether a kernel compiles is for the compiler to say, and not for the interpreter.
        if trial.other_scalars or trial.gradients or (self.ahead and raised.kind == "compile"):
            as_example = False
        if self.options.own:
            taken = {self.plan.example, *(recipe.trial.sizes for recipe in self.passed)}
            strides = trial.layout != "example" and STRIDES_MATTER in raised.detail
            excused = raised.stated and (trial.other_scalars or strides or trial.sizes not in taken)
            # A file that refused ordinary values, or the user's own, would be of no use.
            is_unusual = bool(self.passed) and trial.values not in GIVEN
            excused |= is_unusual and raised.kind == "refusal" and DATA_DECIDES in raised.detail
        else:
            excused = not (self.options.strict or as_example)
            excused &= not trial.gradients or self.method.gradients or raised.kind == "refusal"
        if not excused:
            if raised.about_gpu and not self.passed:
                self.needs_gpu(raised)
            check: Check = raised.kind
            self.conclude(Failure(check=check, detail=raised.detail), outcome)
        detail = raised.detail
        if raised.kind == "compile" and "\n" in detail:
            lines = [line.strip() for line in detail.splitlines() if line.strip(" ^.")]
            detail = ": ".join([*outcome.run.kernels[-1:], lines[-1]])
        limit = Limit(kind=raised.kind, detail=detail, trial=outcome.recipe.description, count=0)
        self.limits.setdefault(_kind_of(raised.detail), limit).count += 1

    def needs_gpu(self, raised: Raised) -> NoReturn:
        detail = f"The candidate seems to need a GPU. {raised.detail}"
        self.conclude(Failure(check="no-gpu", detail=detail))

    def note(self, note: str) -> None:
        if note and note not in self.method.notes:
            self.method.notes.append(note)

    def conclude(self, failure: Failure, outcome: Outcome | None = None) -> NoReturn:
        if outcome:
            failure.trial = outcome.recipe.description
            recipe = outcome.recipe
            if outcome.run.configs == 1:
                recipe = replace(recipe, trial=replace(recipe.trial, config=0))
            failure.repro = self.judge.call("repro", recipe, self.candidate, failure)
        said = _kind_of(failure.detail)
        self.limits = {key: limit for key, limit in self.limits.items() if key not in said}
        self.result.failures.append(failure)
        raise Concluded
