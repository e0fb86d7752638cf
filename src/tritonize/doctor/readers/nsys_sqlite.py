"""The sqlite export of Nsight Systems. Only its tables of GPU work, calls and ranges are read.

A database is a program too: views and generated columns run SQL. So only stored columns of plain
tables are selected, with no joins, and the schema is trusted with nothing.
"""

import contextlib
import re
import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.timelines.names import FAULT, MIGRATION, call_kind, copy_name
from tritonize.doctor.timelines.record import Spans, Timeline

MAX_SECONDS = 300
_MAGIC = b"SQLite format 3\0"
_KERNELS, _COPIES = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_MEMCPY"
_CALLS = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_NAMELESS_WORK = {
    "CUPTI_ACTIVITY_KIND_MEMSET": "Memset",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": "CUDA graph",
    "CUDA_UM_GPU_PAGE_FAULT_EVENTS": FAULT,
}
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP"}
_MANAGED = {11: "HtoD", 12: "DtoH", 13: "DtoD"}
_MEMORIES = {0: "Pageable", 1: "Pinned", 2: "Device", 3: "Array", 4: "Managed", 5: "Device"}
_USER_PREFETCH = 1
_THREAD_BITS = 24
_VERSION = re.compile(r"(_v\d+|_pt[sd][zs])+$")


def recognises(opened: Opened) -> bool:
    return opened.head.startswith(_MAGIC)


def read(opened: Opened) -> Profile:
    with contextlib.ExitStack() as stack:
        path = opened.path
        with path.open("rb") as stored:
            packed = stored.read(len(_MAGIC)) != _MAGIC
        if packed:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "unpacked.sqlite"
            with opened.binary() as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        return read_database(path, opened)


def read_database(path: Path, opened: Opened) -> Profile:
    try:
        # Immutable, so that no lock or journal is made beside the user's file.
        address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
            return _Export(connection, opened, path.stat().st_size).read()
    except (sqlite3.Error, UnicodeError, MemoryError) as error:
        why = "".join(filter(str.isprintable, str(error)))[:100]
        raise opened.refusal(
            f"the database is cut short or damaged ({why}). Export it again with "
            "`nsys export --type sqlite`."
        ) from None


class _Export:
    def __init__(self, connection: sqlite3.Connection, opened: Opened, size: int) -> None:
        self._connection, self._opened = connection, opened
        self._timeline, self._damaged = Timeline(tool="nsys"), 0
        # Pages that point to each other could give rows without end.
        self._most_rows = size // 4
        deadline = time.monotonic() + MAX_SECONDS
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        connection.text_factory = lambda data: data.decode("utf-8", "replace")
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("PRAGMA cell_size_check = ON")
        # A virtual table has no root page.
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        self._tables = {name for (name,) in connection.execute(query)}
        self._strings: dict[object, str] = {}
        self._process: object = None

    def read(self) -> Profile:
        if "StringIds" not in self._tables:
            raise self._opened.refusal("this database is no export of Nsight Systems.")
        self._strings = {key: str(text) for key, text in self._rows("StringIds", "id", "value")}
        processes = self._choose_process()
        parts = (self._read_work, self._read_calls, self._read_ranges)
        for done, part in enumerate(parts):
            self._opened.progress(f"Reading {Path(self._opened.name).name}", done / len(parts))
            part()
        timeline, notes = self._timeline, []
        if processes > 1:
            notes.append(f"of {processes} processes on GPUs, the busiest is judged.")
        if self._damaged:
            notes.append(f"damaged events were left out: {self._damaged:,}.")
        notes = [f"{Path(self._opened.name).name}: {note}" for note in notes]
        return Profile("Nsight Systems sqlite", timeline=timeline, notes=notes)

    def _rows(self, table: str, *columns: str) -> Iterator[Any]:
        """Tables and columns come and go with versions. A missing column reads as None."""
        if table not in self._tables:
            return
        described = self._connection.execute(f"PRAGMA table_xinfo({table})")
        stored = {row[1] for row in described if not row[6]}
        chosen = ", ".join(f'"{name}"' if name in stored else "NULL" for name in columns)
        query = f"SELECT {chosen} FROM {table} NOT INDEXED LIMIT {self._most_rows}"
        yield from self._connection.execute(query)

    def _choose_process(self) -> int:
        """Each process has correlation ids of its own, and each rank a critical path."""
        busy: Counter[tuple[object, object]] = Counter()
        for table in (_KERNELS, _COPIES, *_NAMELESS_WORK):
            for start, end, *owner in self._rows(table, "start", "end", "globalPid", "deviceId"):
                if type(start) is type(end) is int:
                    busy[owner[0], owner[1]] += end - start
        if busy:
            self._process, device = busy.most_common(1)[0][0]
            names = dict(self._rows("TARGET_INFO_GPU", "id", "name"))
            name = names.get(device) or next(iter(names.values()), None)
            self._timeline.device = name[:80] if isinstance(name, str) else None
        return len({process for process, _ in busy if process is not None})

    def _events(self, table: str, owner: str, *columns: str) -> Iterator[Any]:
        """Those of the chosen process. A thread's id is its process's, but for the low bits."""
        process = self._process >> _THREAD_BITS if type(self._process) is int else None
        for row in self._rows(table, "start", "end", owner, *columns):
            if process is None or type(row[2]) is not int or row[2] >> _THREAD_BITS == process:
                yield row

    def _add(self, spans: Spans, start: Any, end: Any, *rest: Any) -> None:
        try:
            spans.add(start / 1e3, (end - start) / 1e3, *rest)
        except (TypeError, ValueError):
            self._damaged += 1

    def _read_work(self) -> None:
        work, place = self._timeline.work, ("globalPid", "deviceId", "streamId", "correlationId")
        for start, end, _, device, stream, link, *names in self._events(
            _KERNELS, *place, "demangledName", "shortName"
        ):
            name = self._strings.get(names[0]) or self._strings.get(names[1]) or "kernel"
            self._add(work, start, end, name, (device, stream), link)
        for start, end, _, device, stream, link, size, *kinds in self._events(
            _COPIES, *place, "bytes", "copyKind", "srcKind", "dstKind", "migrationCause"
        ):
            size = size if type(size) is int and size >= 0 else None
            self._add(work, start, end, _copy(*kinds), (device, stream), link, size)
        for table, name in _NAMELESS_WORK.items():
            for start, end, _, device, stream, link in self._events(table, *place):
                self._add(work, start, end, name, (device, stream), link)

    def _read_calls(self) -> None:
        timeline, names = self._timeline, {}
        for table in _CALLS:
            for start, end, thread, link, key in self._events(
                table, "globalTid", "correlationId", "nameId"
            ):
                if key not in names:
                    names[key] = _VERSION.sub("", self._strings.get(key, "")[:200])
                self._add(timeline.calls, start, end, names[key], thread, link)
        threads = set(timeline.calls.lane)
        for table in ("PROFILER_OVERHEAD", "CUPTI_ACTIVITY_KIND_OVERHEAD"):
            for start, end, thread, key in self._events(table, "globalTid", "nameId"):
                name = self._strings.get(key, "")
                if call_kind(name) == "load":
                    self._add(timeline.calls, start, end, name, thread)
                # On its own threads the profiler holds up nothing.
                elif str(thread) in threads and "buffer full" not in name.lower():
                    self._add(timeline.overhead, start, end, name, thread)

    def _read_ranges(self) -> None:
        for start, end, thread, text, key in self._events(
            "NVTX_EVENTS", "globalTid", "text", "textId"
        ):
            name = text if isinstance(text, str) and text else self._strings.get(key)
            if name and end is not None:
                # `emit_nvtx` marks every op, and appends its numbers.
                name = re.split(r", (?:seq|op_id|sizes) = ", name)[0]
                is_op = name.startswith("aten::")
                spans = self._timeline.ops if is_op else self._timeline.ranges
                self._add(spans, start, end, name, thread)


def _copy(kind: Any, source: Any, target: Any, cause: Any) -> str:
    if kind not in _MANAGED:
        ends = _MEMORIES.get(source, ""), _MEMORIES.get(target, "")
        return copy_name(_DIRECTIONS.get(kind, "other"), *ends)
    if cause == _USER_PREFETCH:
        return copy_name("prefetch")
    return f"{MIGRATION} {_MANAGED[kind]}"
