"""Run trials on the candidate's process, and have the judge's process rule on them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from tritonize.records.verdict import Failure
from tritonize.verify.trial import Recipe, Ruling, Run
from tritonize.worker import WorkerError, turns
from tritonize.worker.remote import Remote

_HEAVY = 1 << 24
"""From this many elements on, a trial takes gigabytes."""


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    run: Run
    ruling: Ruling

    @property
    def failure(self) -> Failure | None:
        return self.run.failure or self.ruling.failure

    @property
    def passed(self) -> bool:
        return self.ruling.compared and self.failure is None


def death(error: WorkerError) -> Failure:
    """The failure of a candidate that took its process with it."""
    if error.kind == "exception":
        raise error  # The runner catches the candidate's exceptions, so this one is ours.
    if error.kind == "timeout":
        detail = f"The candidate hangs: {error.cause}."
        return Failure(
            check="timeout",
            detail=detail,
            cause="A loop never ends, or programs wait for each other.",
        )
    if error.kind == "limit":
        return Failure(check="crash", detail=f"The candidate passed a limit: {error.cause}.")
    if "ran out of memory" in error.cause:
        return Failure(check="untested", detail=f"The check could not go on: {error.cause}.")
    return Failure(check="crash", detail=f"The candidate ended its process: {error.cause}.")


class Attempts:
    def __init__(self, judge: Remote, runner: Remote, timeout: float) -> None:
        self.judge, self.runner, self.timeout = judge, runner, timeout
        # A process cannot open its own shared memory, and a sandbox shares none.
        self._share = runner.worker.isolate and not runner.worker.confined

    def one(self, recipe: Recipe, budget: float = math.inf, counts: bool = True) -> Outcome:
        heavy = recipe.large and recipe.elements >= _HEAVY
        with turns.heavy.get()() if heavy else contextlib.nullcontext():
            return self._finish(recipe, self._start(recipe, budget), counts)

    def each(self, recipes: Sequence[Recipe], budgets: Sequence[float]) -> Iterator[Outcome]:
        """The outcomes in order. The candidate runs the next trial while one is being judged."""
        ahead: Future[Run] | None = None
        for index, recipe in enumerate(recipes):
            if recipe.large:
                yield self.one(recipe, budgets[index])
                continue
            following = recipes[index + 1] if index + 1 < len(recipes) else None
            pending, ahead = ahead or self._start(recipe, budgets[index]), None
            run = self._wait(pending)
            if following and not (run.fatal or run.failure or following.large):
                ahead = self._start(following, budgets[index + 1])
            outcome = self._finish(recipe, pending, counts=True)
            if ahead and outcome.failure and self._wait(ahead).fatal:
                outcome.run.fatal = True
            yield outcome

    def _start(self, recipe: Recipe, budget: float) -> Future[Run]:
        return self.runner.submit("run", recipe, budget, self._share, timeout=self.timeout)

    def _wait(self, pending: Future[Run]) -> Run:
        try:
            return pending.result()
        except WorkerError as error:
            return Run(failure=death(error), fatal=True)

    def _finish(self, recipe: Recipe, pending: Future[Run], counts: bool) -> Outcome:
        run, ruling = self._wait(pending), Ruling(compared=False)
        if run.observation:
            if recipe.large:
                self.runner.call("trim")
            ruling = self.judge.call("rule", recipe, run.observation, counts)
        if recipe.large and not run.fatal:
            self.runner.call("release")
        if ruling.resend and self._share:
            self._share = False
            return self.one(recipe, counts=counts)
        return Outcome(recipe, run, ruling)
