"""Set our own file against a user's and a model's, and keep the fastest that is correct."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tritonize.errors import InputError, TritonizeError
from tritonize.llm.model import Model
from tritonize.llm.prompt import Task
from tritonize.llm.providers import connect
from tritonize.llm.transcript import Transcript
from tritonize.measure import WORKER_ENV
from tritonize.problem.errors import shown
from tritonize.problem.reading import read_source
from tritonize.problem.spec import CandidateSpec
from tritonize.records.generated import Brief
from tritonize.records.measurement import BASELINES, text_hash
from tritonize.records.optimization import Attempt, Confinement, ModelRun, Stop
from tritonize.search import awarding
from tritonize.search.adopting import UnfitError, adopted, parsed
from tritonize.search.arena import Arena, Setting
from tritonize.search.asking import Conversation
from tritonize.search.entries import Entry, best_of, confirm, examine, unfinished
from tritonize.search.generators import Generators
from tritonize.search.outcome import Outcome
from tritonize.targets import target_named
from tritonize.worker import Worker
from tritonize.worker.gpu import gpu_is_likely

_BRIEFING = "tritonize.search.briefing"
_BRIEFING_SECONDS = 600.0


def tournament(setting: Setting, generators: Generators, ours: Callable[[], Outcome]) -> Outcome:
    start = time.monotonic()
    codes = {candidate: _read(candidate) for candidate in generators.candidates}
    with contextlib.ExitStack() as stack:
        model = connect(generators.llm, generators.command) if generators.asks else None
        if model:
            stack.callback(model.close)
            Transcript(generators.transcript)  # A bad file is refused before any work.
        setting.progress("Reading the reference")
        worker = stack.enter_context(Worker({**WORKER_ENV, **setting.env}))
        briefing = worker.submit(f"{_BRIEFING}:brief", setting.spec, timeout=_BRIEFING_SECONDS)
        arena = stack.enter_context(Arena(setting, gpu_is_likely()))
        if not generators.ours:  # Otherwise its workers would disturb our own file's tuning.
            arena.prepare()
        brief: Brief = briefing.result()
        if arena.gpu != bool(brief.architecture):
            arena.close()
            arena = stack.enter_context(Arena(setting, not arena.gpu))
        for candidate, code in codes.items():
            _require_fit(candidate, functools.partial(adopted, code, brief, candidate.name))

        transcript = _transcript(generators, brief)
        own, entries = _own_entry(ours) if generators.ours else (None, [])
        run = ModelRun(model=model.name) if model else None

        def stops() -> Iterator[tuple[Stop, str]]:
            for candidate, code in codes.items():
                entries.append(Entry(unfinished("user", _label(candidate)), code))
                examine(entries[-1], arena, brief, candidate.name)
            if model and run:
                yield from _ask(model, transcript, run, generators, brief, arena, entries, worker)

        winner = _contend(stops(), run, entries, arena, brief)
        with contextlib.suppress(InputError):
            for attempt in (x.attempt for x in entries if x.attempt.round and x.rechecked):
                transcript.note((attempt.round, attempt.sample), attempt)
        if winner and winner.ours and own:
            outcome = own
        elif winner:
            outcome = awarding.adoption(winner, setting, brief, run)
        else:
            outcome = own or awarding.failure(entries, arena, brief)
    record, ran = outcome.record, any(entry.source and not entry.ours for entry in entries)
    record.attempts, record.llm = [entry.attempt for entry in entries], run
    record.choice = awarding.choice(winner, entries, arena.gpu) if winner else ""
    if ran:
        note = arena.sandbox.note
        note = note if model else note.replace("The model's code", "Your code")
        record.sandbox = Confinement(active=arena.sandbox.active, note=note)
    record.seconds = time.monotonic() - start
    return replace(outcome, brief=brief)


def _label(candidate: CandidateSpec) -> str:
    return candidate.path.name + f":{candidate.name}" * bool(candidate.name)


def _read(candidate: CandidateSpec) -> str:
    code = read_source(candidate.path)
    _require_fit(candidate, functools.partial(parsed, code))
    return code


def _require_fit(candidate: CandidateSpec, step: Callable[[], object]) -> None:
    try:
        step()
    except UnfitError as error:
        raise InputError(f"{shown(candidate.path)} cannot be a candidate. {error}") from None


def _own_entry(ours: Callable[[], Outcome]) -> tuple[Outcome | None, list[Entry]]:
    try:
        outcome = ours()
    except TritonizeError as error:  # Others may manage what it cannot.
        said = str(error)
        return None, [
            Entry(Attempt(generator="compiler", label="compiler", verdict="refused", detail=said))
        ]
    record = outcome.record
    attempt = Attempt(
        generator=record.generator,
        label=record.generator,
        verdict=record.verdict,
        detail="".join(f"{failure.check}: {failure.detail}" for failure in record.failures[:1]),
        sha256=text_hash(outcome.source),
    )
    entry = Entry(attempt, source=outcome.source, verdict=record.checked())
    entry.take_times(outcome.measurements)
    return outcome, [entry]


def _ask(
    model: Model,
    transcript: Transcript,
    run: ModelRun,
    generators: Generators,
    brief: Brief,
    arena: Arena,
    entries: list[Entry],
    worker: Worker,
) -> Iterator[tuple[Stop, str]]:
    run.transcript = str(generators.transcript) if generators.transcript else None
    best = best_of(entries)
    if best and best.at_roofline and not generators.insist:
        kinds = [*["compiler"] * generators.ours, *["user"] * bool(generators.candidates), "llm"]
        yield (
            "roofline",
            (
                f"It was not asked, since {best.attempt.label} is already at the roofline. To ask "
                f"anyway, add --generator {','.join(kinds)}."
            ),
        )
    arena.prepare().require_reference()  # No token is spent on what cannot be checked.
    rows = [row for entry in entries if entry.ours for row in entry.run]
    if arena.gpu and not rows:
        arena.setting.progress("Timing eager and torch.compile")
        rows = arena.baselines(functools.partial(worker.call, f"{_BRIEFING}:store_ceilings"))
    worker.close()
    target = target_named(arena.setting.target)
    with contextlib.suppress(InputError):  # a GPU that is none of the known ones
        target = target_named(brief.architecture or target.name)
    baselines = [row for row in rows if row.contender in BASELINES and arena.gpu]
    task = Task(brief, target, baselines)
    with contextlib.closing(model):  # Ctrl-C ends the requests at once, not after the last check.
        yield from Conversation(model, transcript, generators, task, arena, entries, run).hold()


def _transcript(generators: Generators, brief: Brief) -> Transcript:
    """A reply that has seen other kernels must not pass for one that has not."""
    shown_others = generators.ours, bool(generators.candidates)
    ops = [] if brief.reference else list(brief.ops)
    problem = brief.name, brief.reference, brief.inputs, brief.modes, ops, shown_others
    return Transcript(generators.transcript, repr(problem))


def _contend(
    stops: Iterator[tuple[Stop, str]],
    run: ModelRun | None,
    entries: Sequence[Entry],
    arena: Arena,
    brief: Brief,
) -> Entry | None:
    """The winner. If what ended the rounds early fails its second check, they go on."""
    while True:
        try:
            stop, why = next(stops, ("rounds", ""))
        except KeyboardInterrupt:
            stop, why = "interrupted", "It was interrupted."
        except TritonizeError as error:  # Whatever broke, what has passed is not lost.
            if not best_of(entries):
                raise
            stop, why = "interrupted", f"It had to stop: {error}"
        if run:
            run.stopped, run.detail = stop, why
        for entry in entries:
            if arena.gpu and entry.correct and not (entry.timed or entry.ours):
                entry.fail("flagged", "Its timing was interrupted.")
        hopeful = [x for x in entries if x.correct and (x.at_roofline or not arena.gpu)]
        try:
            winner = _confirmed(entries, arena, brief)
        except KeyboardInterrupt:
            winner, stop = best_of(entries), "interrupted"
        if stop not in ("correct", "roofline") or any(entry.correct for entry in hopeful):
            if winner:
                winner.attempt.chosen = True
            return winner


def _confirmed(entries: Sequence[Entry], arena: Arena, brief: Brief) -> Entry | None:
    """The best that also passes its second check."""
    while (best := best_of(entries)) and not (best.ours or best.rechecked):
        try:
            confirm(best, arena, brief)
        except TritonizeError as error:  # Our own file, at least, needs no second check.
            best.fail("unverifiable", f"Its second check could not run: {error}")
        if best.correct:
            # Its first time may have been luck, but a rerun of each near rival is not worth it.
            return best_of([*(entry for entry in entries if entry.ours), best])
        for twin in (x for x in entries if x.source == best.source and x.correct):
            twin.fail(best.attempt.verdict, best.attempt.detail, best.remark)
    return best
