"""Asking through a file, so that no reply is paid for twice."""

import hashlib
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tritonize.llm.model import Model, Place, Prompt, ProviderError, Reply
from tritonize.llm.providers.secrets import Secrets
from tritonize.records import transcript as stored
from tritonize.records.transcript import Exchange, Failure, Note


class Transcript:
    """One problem's part of a transcript file. Threads may share it.

    `problem` is any text that changes with the reference, its inputs and its settings. Replies are
    matched on that, the model and the place: prompts hold measured times, which never repeat.
    Without a path nothing is stored. A bad file raises InputError here, before anything is asked.
    """

    def __init__(self, path: Path | None, problem: str = "") -> None:
        self.path, self._problem = path, short_hash(problem)
        self.resumed: set[Place] = set()
        """Where the reply came from the file, and cost nothing."""
        self._lock, self._secrets = threading.Lock(), Secrets.around()
        self._replies: dict[tuple[str, Place], Exchange] = {}
        self._latest: dict[Place, Exchange] = {}
        if path is not None:
            for entry in stored.read(path):
                if isinstance(entry, Exchange) and entry.problem == self._problem:
                    self._remember(entry)
            stored.require_writable(path)

    def known(self, model: Model, most_tokens: int | None, place: Place) -> Exchange | None:
        """What `ask` would answer with, without asking."""
        known = self._replies.get((source_of(model), place))
        return None if known is None or _had_less_room(known, most_tokens) else known

    def ask(self, model: Model, prompt: Prompt, most_tokens: int | None, place: Place) -> Reply:
        source = source_of(model)
        with self._lock:
            self._secrets = getattr(model, "secrets", self._secrets)
            if known := self.known(model, most_tokens, place):
                self.resumed.add(place)
                self._latest[place] = known
                return Reply(**known.model_dump(include=set(Reply.__dataclass_fields__)))
        prompt, start = self._secrets.hide_in(replace(prompt, place=place)), time.monotonic()
        asked = self._heading(model.name, source, place)
        asked.update(system=prompt.system, messages=[asdict(turn) for turn in prompt.messages])
        try:
            reply = model.ask(prompt, most_tokens)
        except ProviderError as error:
            self._store(Failure(**asked, error=self._secrets.hide(str(error))))
            raise
        exchange = Exchange(
            **asked,
            **self._hidden(asdict(reply)),
            id=uuid.uuid4().hex[:16],
            most_tokens=most_tokens,
            seconds=round(time.monotonic() - start, 3),
        )
        self._store(exchange)
        with self._lock:
            self._remember(exchange)
            self._latest[place] = exchange
        return reply

    def note(self, place: Place, outcome: Mapping[str, Any] | BaseModel) -> None:
        """Store what became of the reply that `ask` last gave for this place."""
        reply = self._latest.get(place)
        heading = self._heading(reply.model if reply else "", reply.source if reply else "", place)
        fields = self._hidden(outcome.model_dump() if isinstance(outcome, BaseModel) else outcome)
        fields = to_jsonable_python(fields, inf_nan_mode="null", serialize_unknown=True)
        self._store(Note(**heading, reply=reply.id if reply else None, outcome=fields))

    def _heading(self, model: str, source: str, place: Place) -> dict[str, Any]:
        return {
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "problem": self._problem,
            "model": model,
            "source": source,
            "round": place[0],
            "sample": place[1],
        }

    def _remember(self, exchange: Exchange) -> None:
        key = exchange.source, (exchange.round, exchange.sample)
        if key in self._replies and self._replies[key].ending == "cut":
            # Its later rounds answered a conversation that has now gone another way.
            self._replies = {
                at: other
                for at, other in self._replies.items()
                if (other.source, other.sample) != (exchange.source, exchange.sample)
                or other.round < exchange.round
            }
        self._replies[key] = exchange

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._secrets.hide(value)
        if isinstance(value, Mapping):
            return {name: self._hidden(item) for name, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list | tuple) else value

    def _store(self, entry: stored.Entry) -> None:
        if self.path is not None:
            stored.append(self.path, entry)


def _had_less_room(exchange: Exchange, most_tokens: int | None) -> bool:
    """Whether it was cut by a cap that has since been raised.

    By half at least: the room that one `--max-tokens` leaves moves a little with the prompt.
    """
    cap = exchange.most_tokens
    if exchange.ending != "cut" or cap is None or exchange.output_tokens < cap:
        return False
    return most_tokens is None or most_tokens >= 1.5 * cap


def source_of(model: Model) -> str:
    """What tells its replies from another model's, without giving away a command."""
    return short_hash(getattr(model, "identity", model.name))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
