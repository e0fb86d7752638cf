"""What was said to and by a model: JSON Lines, only ever added to."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from tritonize.errors import InputError

SCHEMA = 1
MAX_BYTES = 512 * 2**20

_OPENING = f'{{"schema":{SCHEMA},"kind":"'


class Turn(BaseModel):
    role: Literal["user", "assistant"]
    text: str


class Entry(BaseModel):
    kind: str
    date: str
    problem: str
    """Changes with the reference, its inputs and its settings."""
    model: str
    source: str
    """A hash that tells two servers or two commands of one name apart."""
    round: int
    sample: int


class Exchange(Entry):
    kind: Literal["reply"] = "reply"
    id: str
    system: str
    messages: list[Turn]
    most_tokens: int | None
    text: str
    thinking: str = ""
    ending: Literal["complete", "cut", "refused"]
    input_tokens: NonNegativeInt
    output_tokens: NonNegativeInt
    estimated: bool
    seconds: float


class Note(Entry):
    kind: Literal["outcome"] = "outcome"
    reply: str | None
    """The `id` of the exchange that it judges."""
    outcome: dict[str, Any]


class Failure(Entry):
    kind: Literal["error"] = "error"
    system: str
    messages: list[Turn]
    error: str


_KINDS: dict[str, type[Entry]] = {"reply": Exchange, "outcome": Note, "error": Failure}


def read(path: Path) -> list[Entry]:
    """All that is whole. A file that is not there yet holds nothing."""
    try:
        if not path.exists():
            return []
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name another for the transcript.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 2**20} MiB. Start another transcript.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return list(_entries(path, data.decode(errors="replace")))


def require_writable(path: Path) -> None:
    """Raise what `append` would, before a token is spent. It creates nothing."""
    real = Path(os.path.realpath(path))
    nearest = next(place for place in (real, *real.parents) if os.path.exists(place))
    if not os.access(nearest, os.W_OK) or (nearest != real and not nearest.is_dir()):
        raise InputError(f"{path} cannot be written. Name another file for the transcript.")


def append(path: Path, entry: Entry) -> None:
    """Return once it is on disk. Other threads and processes may be adding to the file too."""
    # ASCII only, so that no cut falls inside a character.
    line = json.dumps({"schema": SCHEMA, **entry.model_dump(mode="json")}, separators=(",", ":"))
    data = f"{line}\n".encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            if sys.platform != "win32":
                import fcntl

                # Where the file system has no locks, the single appending write must do.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
            if size := file.seek(0, os.SEEK_END):
                file.seek(size - 1)
                data = data if file.read(1) == b"\n" else b"\n" + data
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{path} could not be written: {error.strerror}.") from None


def _entries(path: Path, text: str) -> Iterator[Entry]:
    for number, raw in enumerate(text.split("\n"), 1):
        line, place = raw.strip(" \t\r\ufeff\0"), f"{path}, line {number}"
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            # Cut short by a kill. Later runs have added to the file, so it may be anywhere.
            if _OPENING.startswith(line) or re.match(r'\{"schema": ?\d+, ?"kind"', line):
                continue
            fields = None
        schema = fields.get("schema") if isinstance(fields, dict) else None
        if isinstance(schema, int | float) and schema > SCHEMA:
            raise InputError(
                f"{place} has schema {schema}, and this tritonize reads schema {SCHEMA}. "
                "Upgrade tritonize, or name another file for the transcript."
            )
        if schema != SCHEMA or not isinstance(fields.get("kind"), str):
            raise InputError(
                f"{place} is not from a transcript. The file is left as it is: name another."
            )
        if kind := _KINDS.get(fields["kind"]):  # a later version may add kinds
            try:
                yield kind.model_validate(fields)
            except ValidationError as error:
                fault = error.errors()[0]
                raise InputError(
                    f"{place} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
                    "Mend the line, or delete it."
                ) from None
