"""Make a recorded window into a trace of the steady state, with a source line on each op."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

Event = dict[str, Any]

MAX_WARM_UP_SHARE = 1 / 3
"""Of a window's ops. Whatever first appears later than this is another phase, and stays."""
REPEATS = 3

# How many neighbours on each side must agree for two ops to be taken as one line's; surest first.
_CONTEXTS = (8, 1)


def outermost_ops(events: Sequence[Event]) -> list[Event]:
    """In order of time."""
    ops = [event for event in events if event.get("cat") == "cpu_op" and "dur" in event]
    ops.sort(key=lambda op: (op["ts"], -op["dur"]))
    ends: dict[Hashable, float] = {}
    found = []
    for op in ops:
        if op["ts"] >= ends.get(op.get("tid"), float("-inf")):
            ends[op.get("tid")] = op["ts"] + op["dur"]
            found.append(op)
    return found


def loop_start(ops: Sequence[Event]) -> float | None:
    """When the loop had been through once: first calls load modules and fill caches.

    None where nothing repeats, or nothing can be spared.
    """
    kinds = [_kind(op) for op in ops]
    counts = Counter(kinds)
    seen: set[Hashable] = set()
    last_new = None
    for place, kind in enumerate(kinds[: int(len(kinds) * MAX_WARM_UP_SHARE)]):
        if kind not in seen and counts[kind] >= REPEATS:
            last_new = place
        seen.add(kind)
    if last_new is None:
        return None
    return float(ops[last_new]["ts"] + ops[last_new]["dur"])


def between(events: Sequence[Event], start: float, end: float) -> list[Event]:
    """What straddles an edge is cut to it. Names of processes and threads stay."""
    kept = []
    for event in events:
        if event.get("ph") == "M" or "ts" not in event:
            kept.append(event)
            continue
        first, last = event["ts"], event["ts"] + event.get("dur", 0)
        if start <= first and last <= end:
            kept.append(event)
        elif first < end and last > start + 1e-3:
            first = max(first, start)
            kept.append({**event, "ts": first, "dur": min(last, end) - first})
    return kept


def line_events(ops: Sequence[Event], notes: Sequence[tuple[float, str | None]]) -> list[Event]:
    """A frame around each op whose line is known, as `with_stack` would have written it.

    `notes` say which frame ran from each time on, and None where nobody was looking.
    """
    times = [when for when, _ in notes]
    places = (bisect.bisect(times, op["ts"] + op["dur"] / 2) for op in ops)
    seen = [notes[place - 1][1] if place else None for place in places]
    numbers: dict[Hashable, int] = {}
    kinds = tuple(numbers.setdefault(_kind(op), len(numbers)) for op in ops)
    frames = list(seen)
    for width in _CONTEXTS:
        padded = (-1,) * width + kinds
        contexts = [padded[at : at + 2 * width + 1] for at in range(len(ops))]
        votes: dict[Hashable, Counter[str]] = defaultdict(Counter)
        for context, frame in zip(contexts, seen, strict=True):
            if frame:
                votes[context][frame] += 1
        for at, context in enumerate(contexts):
            if frames[at] is None and context in votes:
                frame, count = votes[context].most_common(1)[0]
                frames[at] = frame if count > 0.75 * votes[context].total() else None
    return [
        {"ph": "X", "cat": "python_function", "name": frame, "args": {}}
        | {"pid": op["pid"], "tid": op["tid"], "ts": op["ts"] - 0.01, "dur": op["dur"] + 0.02}
        for op, frame in zip(ops, frames, strict=True)
        if frame
    ]


def _kind(op: Event) -> Hashable:
    return op.get("name"), str(op.get("args", {}).get("Input Dims"))
