"""Rounds of asking a model, within a cap on the tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from tritonize.errors import InputError
from tritonize.llm import feedback
from tritonize.llm.model import (
    ContextOverflowError,
    Model,
    Place,
    Prompt,
    ProviderError,
    Reply,
    estimated_tokens,
)
from tritonize.llm.prompt import FULL, SHORTEST, Task, Tried, kernels_of, prompt_for
from tritonize.llm.replies import NoCodeError, code_in
from tritonize.llm.transcript import Transcript
from tritonize.records.optimization import ModelRun, Result, Stop
from tritonize.records.transcript import Exchange
from tritonize.search.arena import Arena
from tritonize.search.entries import Entry, best_of, examine, unfinished
from tritonize.search.generators import Generators
from tritonize.worker.futures import in_thread

_LEAST_REPLY = 400
"""Tokens. No file fits in fewer, so to ask would be a waste."""
_MARGIN = 1.15
"""A prompt's tokens are known only once they are spent, and tokenizers differ."""
_OWN = {"label", "round", "sample", "input_tokens", "output_tokens"}
"""What a reply does not share with an earlier one of the same code."""
_WITHOUT_CODE: dict[str, Result] = {"complete": "no-code", "cut": "cut", "refused": "refused"}


class Conversation:
    """Adds an entry for each reply. Each sample goes on from its own last reply."""

    def __init__(
        self,
        model: Model,
        transcript: Transcript,
        generators: Generators,
        task: Task,
        arena: Arena,
        entries: list[Entry],
        run: ModelRun,
    ) -> None:
        self._model, self._transcript, self._generators = model, transcript, generators
        self._task, self._arena, self._entries, self._run = task, arena, entries, run
        self._length, self._margin = FULL, _MARGIN

    def hold(self) -> Iterator[tuple[Stop, str]]:
        """Yields why it stops. After an early success that did not hold, it can go on."""
        rounds = self._generators.rounds
        for number in range(1, rounds + 1):
            self._arena.prepare()
            self._arena.setting.progress(f"Asking {self._model.name}, round {number} of {rounds}")
            if not (asked := self._ask_all(number)):
                cap = self._generators.max_tokens
                yield "tokens", f"--max-tokens {cap} leaves too little for a prompt and its reply."
                return
            # All are counted first: they are paid for, whatever the first one turns out to be.
            replies, errors = [], []
            for sample, answer in asked.items():
                place = number, sample
                try:
                    replies.append((place, self._counted(place, *answer.result())))
                except (ProviderError, InputError) as error:  # or a transcript's full disk
                    errors.append(error)
            for place, reply in replies:
                self._enter(place, reply)
                if not self._arena.gpu and self._entries[-1].correct:
                    yield "correct", "With nothing to time, the first correct reply ended it."
            if any(entry.at_roofline and entry.attempt.round for entry in self._entries):
                yield "roofline", "A reply reached the roofline."
            if errors:
                yield "provider", f"It could not be asked in round {number}: {errors[0]}"
                return
        yield "rounds", "The rounds were used up."

    def _ask_all(self, number: int) -> dict[int, Future[tuple[Prompt, Reply]]]:
        writers = {k: self._writer(k) for k in range(1, self._generators.samples + 1)}
        return {
            sample: in_thread(functools.partial(self._ask, writers[sample], most, (number, sample)))
            for sample, most in sorted(self._limits(number, writers).items())
        }

    def _limits(
        self, number: int, writers: Mapping[int, Callable[[int], Prompt]]
    ) -> Mapping[int, int | None]:
        """As many samples as the cap allows, each with a share that it cannot exceed."""
        if (cap := self._generators.max_tokens) is None:
            return dict.fromkeys(writers)
        left = cap - self._run.input_tokens - self._run.output_tokens
        costs = {k: int(self._margin * _tokens(x(self._length))) for k, x in writers.items()}
        shares, stored = _shared(left, costs), {}
        for sample in writers:
            # A stored reply takes what it took, which may be far from its share.
            most = shares.get(sample, 0)
            if known := self._transcript.known(self._model, most, (number, sample)):
                del costs[sample]
                if (spent := known.input_tokens + known.output_tokens) <= left or most:
                    stored[sample], left = most, left - spent
        return stored | _shared(left, costs)

    def _ask(
        self, write: Callable[[int], Prompt], most: int | None, place: Place
    ) -> tuple[Prompt, Reply]:
        length = self._length
        while True:
            prompt = write(length)
            try:
                return prompt, self._transcript.ask(self._model, prompt, most, place)
            except ContextOverflowError:
                shorter = (n for n in range(length + 1, SHORTEST + 1) if write(n) != prompt)
                if not (length := next(shorter, 0)):
                    raise
                self._length = max(self._length, length)

    def _counted(self, place: Place, prompt: Prompt, reply: Reply) -> Reply:
        run = self._run
        run.rounds, run.resumed = place[0], len(self._transcript.resumed)
        run.input_tokens += reply.input_tokens
        run.output_tokens += reply.output_tokens
        run.estimated |= reply.estimated
        # A stored reply answered another prompt than this.
        known = place in self._transcript.resumed and self._transcript.known(self._model, 0, place)
        self._margin = max(self._margin, 1.05 * reply.input_tokens / _tokens(known or prompt))
        return reply

    def _writer(self, sample: int) -> Callable[[int], Prompt]:
        replies = [entry for entry in self._entries if entry.attempt.round]
        own = [entry for entry in replies if entry.attempt.sample == sample]
        last, best = _last_of(own), best_of(self._entries)
        history = [_line(entry) for entry in replies if entry not in own[-1:]]
        shown = None
        if best and (code := kernels_of(best.source) if best.ours else best.code):
            what = "Its kernels, without their launcher." if best.ours else "It is correct."
            time = f" It takes {feedback.timed(best.timed)}." if best.timed else ""
            shown = Tried(code, what + time)
        return functools.partial(prompt_for, self._task, shown, last, history)

    def _enter(self, place: Place, reply: Reply) -> None:
        number, sample = place
        attempt = unfinished(
            "llm",
            f"round {number}" + f", sample {sample}" * (self._generators.samples > 1),
            round=number,
            sample=sample,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
        )
        entry, earlier = Entry(attempt), [x for x in self._entries if x.attempt.round]
        self._entries.append(entry)
        try:
            entry.code = code_in(reply, self._task.brief.name)
        except NoCodeError as error:
            entry.fail(_WITHOUT_CODE[reply.ending], str(error).partition(". ")[0] + ".", str(error))
        else:
            if twin := next((x for x in earlier if x.code == entry.code), None):
                same = twin.attempt.model_copy(update=attempt.model_dump(include=_OWN))
                self._entries[-1] = entry = replace(twin, attempt=same)
            else:
                examine(entry, self._arena, self._task.brief)
        self._transcript.note(place, entry.attempt)


def _shared(left: int, costs: Mapping[int, int]) -> dict[int, int]:
    """An equal limit for the replies to as many of the first prompts as leave room for one."""
    for count in range(len(costs), 0, -1):
        samples = list(costs)[:count]
        if (most := (left - sum(costs[k] for k in samples)) // count) >= _LEAST_REPLY:
            return dict.fromkeys(samples, most)
    return {}


def _tokens(prompt: Prompt | Exchange) -> int:
    texts = [prompt.system, *(message.text for message in prompt.messages)]
    return sum(estimated_tokens(text) + 8 for text in texts)


def _last_of(entries: Sequence[Entry]) -> Tried | None:
    """After a reply without code, the one before it is still the one to mend."""
    if not entries:
        return None
    last = entries[-1]
    coded = next((entry for entry in reversed(entries) if entry.code), last)
    later = f"\nYour reply to that was no use. {last.remark}" * (coded is not last)
    return Tried(coded.code, coded.remark + later)


def _line(entry: Entry) -> str:
    said = feedback.timed(entry.timed) if entry.timed else " ".join(entry.attempt.detail.split())
    return f"{entry.attempt.label}: {entry.attempt.verdict}. {said[:200]}"
