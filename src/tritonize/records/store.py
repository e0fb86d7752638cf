"""The results file: JSON Lines, one measurement a line, only ever added to."""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from tritonize.errors import InputError
from tritonize.records.measurement import SCHEMA, Machine, Measurement

RESULTS = "results.jsonl"
MAX_BYTES = 512 * 2**20

_OPENING = f'{{"schema":{SCHEMA},"run":'
_ANY_OPENING = re.compile(r'\{\s*"schema"\s*:\s*\d+\s*,\s*"run"\s*:')
_CONTENT = re.compile(r"[^\s\ufeff]")
_TIME_LIMITS_US = (1e-9, 1e15)
"""No clock gives a time outside these, and ratios of times inside them cannot overflow."""

Warn = Callable[[str], None]


def append(path: Path, measurements: Sequence[Measurement]) -> None:
    """Add all of the records or none, and return once they are on disk."""
    _require_place(path)
    data = "".join(map(_line, measurements)).encode()
    try:
        with path.open("a+b", buffering=0) as file:
            _lock(file)
            file.seek(0)
            before = file.readall()
            # Parsing every line again would make a long suite quadratic.
            _require_results(path, before, thorough=False)
            if before and not before.endswith(b"\n"):
                data = b"\n" + data
            if len(before) + len(data) > MAX_BYTES:
                raise _too_large(path)
            try:
                while data:  # a write is short only as the disk fills, and the next one says so
                    data = data[file.write(data) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(len(before))
                raise
    except OSError as error:
        raise InputError(f"{path} could not be written: {error.strerror}.") from None


def require_appendable(path: Path) -> None:
    """Raise what `append` would, before any work is spent. It creates nothing."""
    _require_place(path)
    if path.exists():
        _require_results(path, _contents(path), thorough=True)


def read(paths: Sequence[Path], warn: Warn) -> list[Measurement]:
    """The records of results files, of folders that hold one, or of what `bench --json` printed."""
    return [record for path in paths for record in _records(located(path), warn)]


def located(path: Path) -> Path:
    return path / RESULTS if os.path.isdir(path) else path


def latest(measurements: Sequence[Measurement]) -> list[Measurement]:
    """The newest record for each case, device and contender. Of equal dates, the later line."""
    newest: dict[tuple[object, ...], Measurement] = {}
    for record in measurements:
        key = record.case.key, device_of(record.machine), record.contender
        if key not in newest or moment(record) >= moment(newest[key]):
            newest[key] = record
    return list(newest.values())


def device_of(machine: Machine) -> str:
    """The name under which times may be pooled. A CPU on other threads is another device."""
    if machine.kind == "none":
        return "no GPU"
    name = machine.device or machine.kind
    if machine.kind == "cpu" and machine.threads:
        return f"{name}, {machine.threads} thread{'s' * (machine.threads != 1)}"
    return name


def moment(record: Measurement) -> datetime:
    """When it was measured. A date that cannot be read is older than any other."""
    try:
        date = datetime.fromisoformat(record.date)
    except ValueError:
        date = datetime.min
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def is_time(value: object) -> bool:
    return isinstance(value, int | float) and _TIME_LIMITS_US[0] <= value <= _TIME_LIMITS_US[1]


def _line(record: Measurement) -> str:
    # ASCII only, so that no cut falls inside a character, and no editor's encoding matters.
    fields = {"schema": SCHEMA, **json.loads(record.model_dump_json())}
    return json.dumps(fields, separators=(",", ":")) + "\n"


def _lock(file: io.FileIO) -> None:
    if sys.platform != "win32":
        import fcntl

        # Some network file systems have no locks. The single appending write must then do.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)


def _require_place(path: Path) -> None:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as {path / RESULTS}.")
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir():
            raise InputError(f"{path}: the folder {folder} does not exist. Make it first.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Name another file.")
        if not os.access(path if path.exists() else folder, os.W_OK):
            raise InputError(f"{path} is not writable. Name another file.")
        if path.exists() and path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name another file.") from None


def _require_results(path: Path, data: bytes, thorough: bool) -> None:
    """Refuse a file that could not be read once lines were added to it."""
    text = _decoded(data)
    if not json.detect_encoding(data).startswith("utf-8") or _is_document(text):
        raise InputError(
            f"{path} is not JSON Lines in UTF-8, so records cannot be added to it. "
            "Name another file."
        )
    for index, (number, line) in enumerate(_lines(text)):
        if thorough or not line.startswith(_OPENING):
            try:
                _parsed(line, path, number, index == 0, lambda _: None)
            except InputError as error:
                raise InputError(f"{error} No record was added to it.") from None


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a results file. "
        "Split it by lines, or start another."
    )


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    return data


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_document(text: str) -> bool:
    """Whether it opens with an indented object or an array of objects, and so is not in lines."""
    return bool(re.match(r'\s*(\{[ \t\r]*\n\s*"|\[\s*\{)', text))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        # Joined files have a byte order mark inside, and a power cut can leave zeros at the end.
        if line := line.strip(" \t\r\ufeff").rstrip("\0\x1a"):
            yield number, line


def _records(path: Path, warn: Warn) -> Iterator[Measurement]:
    text = _decoded(_contents(path))
    if not _is_document(text):
        for index, (number, line) in enumerate(_lines(text)):
            yield from _parsed(line, path, number, index == 0, warn)
        return
    # There may be several, as `bench --json >> FILE` and jq leave them.
    end, number, start = 0, 1, 0
    while found := _CONTENT.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            document, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        for fields in document if isinstance(document, list) else [document]:
            yield from _unpacked(fields, f"{path}, from line {number}", warn)


def _parsed(line: str, path: Path, number: int, first: bool, warn: Warn) -> list[Measurement]:
    place = f"{path}, line {number}"
    try:
        fields = from_json(line)
    except ValueError as error:
        opens_a_record = _OPENING.startswith(line) or _ANY_OPENING.match(line)
        if str(error).startswith("EOF while parsing") and (
            opens_a_record or (not first and line.startswith("{"))
        ):
            warn(f"{place} was cut short, as by a kill while it was written, and is left out.")
            return []
        if first and not opens_a_record:
            raise InputError(
                f"{path} is not a results file: line {number} is not a JSON record. "
                "`bench -o` and `suite` write results files."
            ) from None
        cause = str(error).replace("line 1 ", "")
        raise InputError(f"{place} is damaged: {cause}. Mend the line, or delete it.") from None
    return _unpacked(fields, place, warn)


def _unpacked(fields: Any, place: str, warn: Warn) -> list[Measurement]:
    schema = fields.get("schema") if isinstance(fields, dict) else None
    if type(schema) in (int, float) and schema > SCHEMA:  # type: ignore[operator]
        raise InputError(
            f"{place} has schema {schema}, and this tritonize reads schema {SCHEMA}. "
            "Upgrade tritonize."
        )
    if schema != SCHEMA:
        raise InputError(f'{place} is not from a results file: it lacks "schema": {SCHEMA}.')
    if isinstance(records := fields.get("records"), list):
        return [_record(one, f"{place}, record {n}", warn) for n, one in enumerate(records, 1)]
    return [_record(fields, place, warn)]


def _record(fields: Any, place: str, warn: Warn) -> Measurement:
    if not isinstance(fields, dict) or not fields.keys() & {"run", "case", "contender"}:
        raise InputError(f"{place} is not from a results file: it holds no measurement.")
    _drop_impossible_times(fields, place, warn)
    try:
        return Measurement.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise InputError(
            f"{place} is damaged: {field}: {fault['msg']}. Mend the record, or delete it."
        ) from None


def _drop_impossible_times(fields: dict[str, Any], place: str, warn: Warn) -> None:
    """A time of zero, below zero or NaN (which JSON holds as null) becomes a gap."""
    for name in ("device_samples", "wall_samples"):
        if isinstance(samples := fields.get(name), list) and None in samples:
            fields[name] = [math.nan if sample is None else sample for sample in samples]
    for name in ("device_us", "wall_us"):
        if not isinstance(time := fields.get(name), dict):
            continue
        for part in ("median", "low", "high"):
            value = time.get(part, "")
            if isinstance(value, int | float | None) and not is_time(value):
                gap = f"its {name}.{part} is {'NaN' if value is None else value}, which is no time"
                warn(f"{place} counts as not timed: {gap}.")
                fields.update(device_us=None, wall_us=None, share_of_bound=None)
                fields["gap"] = fields.get("gap") or gap
                return
