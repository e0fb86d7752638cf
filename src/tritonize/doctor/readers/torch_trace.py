"""Traces of the PyTorch profiler, in the schema of 2021 and of today, from CUDA or ROCm."""

import io
import re
import sys
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.readers.torch_trace_json import MalformedError, Scanner
from tritonize.doctor.timelines.names import call_kind, range_kind
from tritonize.doctor.timelines.operands import OPS, Operands, op_name, parse_operands
from tritonize.doctor.timelines.record import Timeline

_START = re.compile(r'^[ \t]*(\{\s{0,200}"|\[\s{0,200}\{)', re.MULTILINE)
_SIGNS = re.compile(r'"traceEvents"\s*:|"schemaVersion"\s*:|"ph"\s*:\s*"')
_FRAME = re.compile(r"([^<].{0,400}\.py|<[\w-]{1,80}>)\((\d{1,7})\): ")
_NOT_THE_USERS = {"torch", "triton", "tritonize", *sys.stdlib_module_names} - {"test", "code"}
_MOST_OPERANDS = 200_000


def recognises(opened: Opened) -> bool:
    return _start(opened.head_text) is not None


def _start(head: str) -> int | None:
    """Where the JSON begins, since a program's output may come before it."""
    sign = _SIGNS.search(head)
    first = sign and _START.search(head, 0, sign.end())
    if not sign or not first:
        return None
    # Output may hold JSON too. A trace's own inner lines are indented, or follow its first.
    starts = [found.start() for found in _START.finditer(head, 0, sign.end())]
    return first.start() if sign[0].startswith('"ph') or not starts[0] else starts[-1]


def read(opened: Opened) -> Profile:
    reader = _Reader()
    with opened.binary() as binary:
        scanner = Scanner(
            io.TextIOWrapper(binary, opened.encoding, "replace"), _start(opened.head_text) or 0
        )
        try:
            reader.read(scanner)
        except MalformedError as error:
            raise opened.refusal(f"{error}. Export the trace again.") from None
    timeline = reader.timeline
    if not (timeline.work or timeline.calls or timeline.ops or timeline.ranges):
        raise opened.refusal(
            "it holds no events of the PyTorch profiler. If that had a schedule, call its "
            "`step()` often enough to reach the active steps."
        )
    notes = [f"{Path(opened.name).name}: damaged events were left out: {reader.damaged:,}."]
    return Profile("PyTorch profiler trace", timeline=timeline, notes=notes[: reader.damaged])


class _Reader:
    def __init__(self) -> None:
        self.timeline, self.damaged = Timeline(), 0
        self._operands: dict[str, Operands | None] = {}
        self._devices: Counter[object] = Counter()
        self._takers = {
            **dict.fromkeys(("kernel", "Kernel", "gpu_memset", "Memset"), self._work),
            **dict.fromkeys(("gpu_memcpy", "Memcpy"), self._work),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), self._call),
            **dict.fromkeys(("cpu_op", "Operator"), self._op),
            "user_annotation": self._range,
            "python_function": self._frame,
            "overhead": self._overhead,
        }

    def read(self, scanner: Scanner) -> None:
        if scanner.peek() == "[":
            return self._events(scanner)
        devices = None
        for key in scanner.keys():  # noqa: SIM118
            if key == "traceEvents":
                self._events(scanner)
            elif key == "deviceProperties":
                devices = scanner.value()
            else:
                scanner.value()
        used = max(self._devices, key=self._devices.__getitem__, default=None)
        for device in devices if isinstance(devices, list) else ():
            if isinstance(device, dict) and device.get("id") == used and device.get("name"):
                self.timeline.device = str(device["name"])[:80]

    def _events(self, scanner: Scanner) -> None:
        for event in scanner.items():
            try:
                if event.get("ph") == "X" and (take := self._takers.get(event.get("cat"))):
                    start, length = float(event["ts"]), float(event["dur"])
                    take(start, length, event["name"], event.get("tid"), event.get("args") or {})
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
                self.damaged += 1

    def _work(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        if start == length == 0:
            return  # CUPTI had no time for it.
        self._devices[args.get("device")] += 1
        self.timeline.work.add(
            start, length, name, lane, _whole(args.get("correlation")), _whole(args.get("bytes"))
        )

    def _call(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        self.timeline.calls.add(start, length, name, lane, _whole(args.get("correlation")))

    def _op(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        # Before `user_annotation`, ranges were ops.
        if "::" not in name and range_kind(name):
            return self._range(start, length, name, lane, args)
        operands = self._operands_of(args) if op_name(name) in OPS else None
        self.timeline.ops.add(start, length, name, lane, args.get("Sequence number"), operands)
        if stack := args.get("Call stack"):
            frames = (frame.strip() for frame in stack.split(";"))
            self._frame(start, length, next(filter(_location, frames), ""), lane, args)

    def _operands_of(self, args: Any) -> Operands | None:
        dims = args.get("Input Dims") or args.get("Input dims")
        if not dims:
            return None
        raw = dims, args.get("Input type"), args.get("Concrete Inputs")
        key = repr(raw)
        if key not in self._operands and len(self._operands) < _MOST_OPERANDS:
            self._operands[key] = parse_operands(*raw)
        return self._operands.get(key)

    def _range(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        self.timeline.ranges.add(start, length, name, lane)

    def _frame(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        if location := _location(name):
            self.timeline.frames.add(start, length, location, lane)

    def _overhead(self, start: float, length: float, name: str, lane: object, args: Any) -> None:
        # CUPTI files under overhead what the driver does too, and a wait for room in the queue.
        if call_kind(name) == "load":
            self.timeline.calls.add(start, length, name, lane)
        elif name != "Command Buffer Full":
            self.timeline.overhead.add(start, length, name, lane)


def _whole(value: Any) -> int | None:
    """Tools that rewrite JSON turn integers into floats, or into text."""
    if isinstance(value, str):
        value = int(value) if value.isdecimal() else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 1 << 60 else None


@lru_cache(1 << 14)
def _location(frame: str) -> str | None:
    """`model.py:12` for a frame of the user's, without the folders, which may be private."""
    if not (found := _FRAME.match(frame)):
        return None
    folders = re.split(r"[/\\]", re.split(r"-packages[/\\]|[/\\]python3[.\d]*[/\\]", found[1])[-1])
    if folders[0].removesuffix(".py") in _NOT_THE_USERS or "tritonize" in folders[-4:-1]:
        return None
    return f"{folders[-1]}:{found[2]}"
