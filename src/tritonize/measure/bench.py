"""Check candidates, then time them beside eager PyTorch and torch.compile. It needs no torch."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tritonize.measure.options import BenchOptions
from tritonize.measure.referee import Alone, Fields, Referee
from tritonize.problem.reading import read_source
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.measurement import BASELINES, Measurement, text_hash
from tritonize.records.stamp import provenance
from tritonize.records.verdict import Verdict
from tritonize.verify.checker import Checker
from tritonize.verify.trial import Candidate, Options
from tritonize.worker.gpu import gpu_is_likely

Progress = Callable[[str], None]

_INTERPRETED = "it launches Triton kernels, and the interpreter's time is not their speed"
_WEAKER = re.compile("memory|^Float64 does not fit|lack of time")


def bench(
    spec: ProblemSpec,
    entrants: Mapping[str, Candidate],
    options: BenchOptions | None = None,
    *,
    progress: Progress = lambda step: None,
    alone: Alone = contextlib.nullcontext,
    env: Mapping[str, str] | None = None,
    isolate: bool = True,
) -> list[Measurement]:
    """One run. Raises InputError if the reference does not run, or a file cannot be read."""
    (run,) = bench_each(
        [spec], entrants, options, progress=progress, alone=alone, env=env, isolate=isolate
    )
    return run


def bench_each(
    specs: Sequence[ProblemSpec],
    entrants: Mapping[str, Candidate],
    options: BenchOptions | None = None,
    *,
    progress: Progress = lambda step: None,
    alone: Alone = contextlib.nullcontext,
    env: Mapping[str, str] | None = None,
    isolate: bool = True,
) -> Iterator[list[Measurement]]:
    """A run for each problem in turn, all in the same processes."""
    options = options or BenchOptions()
    Options(**options.checking)  # A misspelt option should not cost the start of the workers.
    hashes = {name: _hash(candidate) for name, candidate in entrants.items()}
    with contextlib.ExitStack() as stack:
        referee = stack.enter_context(Referee(specs[0], options, isolate, env))
        checker = None
        if options.check and entrants:
            # The guess lets all the workers start at once.
            gpu = options.device == "cuda" and gpu_is_likely()
            checker = stack.enter_context(Checker(specs[0], gpu, isolate, env=env))
            if gpu and not referee.can_time:
                checker.close()
                checker = stack.enter_context(Checker(specs[0], False, isolate, env=env))
        for number, spec in enumerate(specs):
            if number:
                referee.turn_to(spec)
            if number and checker:
                checker.turn_to(spec)
            place = f" ({number + 1} of {len(specs)})" * (len(specs) > 1)
            known: dict[str, Fields] = {}
            for name, candidate in entrants.items():
                known[name] = {"checked": "unchecked", "sha256": hashes[name]}
                if checker:
                    progress(f"Checking {name}{place}")
                    known[name] |= checked_fields(_check(checker, candidate, options), options)
            if referee.can_time:
                progress(f"Compiling and timing{place}")
            if checker:
                checker.settle()
            fit = {name: entrants[name] for name in entrants if "gap" not in known[name]}
            yield referee.measure(fit, known, alone)


def checked_fields(verdict: Verdict, options: BenchOptions) -> Fields:
    """What a verdict adds to a record. A candidate that gets a gap here is not timed."""
    notes = [note for note in verdict.method.notes if _WEAKER.search(note)]
    fields: Fields = {"checked": verdict.verdict, "torch_ops": verdict.torch_ops, "notes": notes}
    if verdict.verdict == "wrong":
        fields["gap"] = verdict.summary()
    elif options.device == "cpu" and verdict.kernels:
        fields["gap"] = _INTERPRETED
    elif not verdict.correct:
        notes.append(verdict.summary())
    return fields


def named(candidates: Iterable[tuple[str, Candidate]]) -> dict[str, Candidate]:
    """Each under its name, with a number where that is taken."""
    entrants: dict[str, Candidate] = {}
    for wanted, candidate in candidates:
        name, count = wanted, 1
        while name in entrants or name in BASELINES:
            count += 1
            name = f"{wanted} ({count})"
        entrants[name] = candidate
    return entrants


def _check(checker: Checker, candidate: Candidate, options: BenchOptions) -> Verdict:
    own = isinstance(candidate, CandidateSpec) and provenance(candidate.path) == "ours"
    usual = {"own": own, "needs_kernel": False, "seed": options.seed, "timeout": options.timeout}
    return checker.check(candidate, **(usual | dict(options.checking)))


def _hash(candidate: Candidate) -> str:
    if isinstance(candidate, CandidateSpec):
        return text_hash(read_source(candidate.path))
    return hashlib.sha256(candidate.pickled).hexdigest() if candidate.pickled else ""
