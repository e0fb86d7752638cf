"""Run one trial again in this process, where a debugger and `print` can reach the kernel."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonize.problem.live import live_spec
from tritonize.problem.spec import CandidateSpec, ProblemSpec, Settings
from tritonize.problem.tensors import copied, map_tensors, tensors_in
from tritonize.verify.trial import Candidate, LiveCandidate, Options, Recipe, Ruling, Trial


def replay(
    reference: str | Callable[..., Any],
    candidate: str | Callable[..., Any],
    args: Sequence[Any] | str,
    *,
    device: str = "cpu",
    init_args: tuple[Any, ...] | None = None,
    inputs: Sequence[str] = (),
    settings: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    **how: Any,
) -> None:
    """Raise AssertionError if the candidate is wrong on `args`. A failure's script calls this.

    `args` is a list, or "example" or "make_inputs" for the file's own. `how` holds fields of
    `Trial`. On the CPU the kernel is interpreted, so call this before anything imports Triton.
    """
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from tritonize.verify.judge import Judge
    from tritonize.verify.runner import Runner

    modes, gpu = Settings(**settings or {}), device != "cpu"
    if isinstance(reference, str):
        spec = ProblemSpec.parse(reference, inputs, modes)
    else:
        spec = live_spec(reference, args, modes, isolate=False)
    other: Candidate = (
        CandidateSpec.parse(candidate)
        if isinstance(candidate, str)
        else LiveCandidate(target=candidate)
    )
    trial = Trial((), args if isinstance(args, str) else "example", **how)

    def given(device: Any = "cpu", seed: int = 0) -> tuple[Any, ...]:
        values = tuple(copied(args, device))
        # A trial of a second call asks for other values to make the first one with.
        halved = map_tensors(values, lambda x: x / 2 if x.is_floating_point() else x)
        return values if seed == trial.seed else halved

    with tempfile.TemporaryDirectory() as folder:
        runner, judge = Runner(spec, gpu, folder), Judge(spec, gpu)
        if not isinstance(args, str):
            runner.problem = judge.problem = dataclasses.replace(judge.problem, inputs=given)
        dense = [x for x in tensors_in(args) if x.layout == torch.strided]
        strict: dict[str, Any] = {"strict": True} if any(x.isnan().any() for x in dense) else {}
        judge.begin(Options(**(options or {}) | strict))
        recipe = Recipe(trial, "", "", {}, {}, init_args, "the given arguments", elements=0)
        if failure := runner.load(other):
            raise AssertionError(failure)
        run = runner.run(recipe)
        if run.raised:
            raise AssertionError(run.raised.detail)
        ruling = judge.rule(recipe, run.observation) if run.observation else Ruling()
        if failure := run.failure or ruling.failure:
            raise AssertionError(failure)
