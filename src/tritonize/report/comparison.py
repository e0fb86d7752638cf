"""Two sets of records against each other: what got slower, what broke, and what else changed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist, median
from typing import Literal

from tritonize.errors import InputError
from tritonize.records.figures import counted
from tritonize.records.measurement import Measurement
from tritonize.records.store import device_of
from tritonize.records.timing import EAGER, HOST_BOUND, Estimate, Record
from tritonize.report.contests import Clock, current, time_of
from tritonize.report.wording import absence, inputs_of, reasons

WALL_ALLOWANCE = 0.10
"""Added to the threshold for wall time: a host varies more between processes than a GPU does."""
LEAST_US = 1.0
"""A smaller change is within the cost of the timer's own events."""
_FALSE_ALARMS = 0.01
"""The chance that sampling noise alone raises an alarm, in all the rows together."""

Status = Literal["broken", "slower", "faster", "mended", "same", "untimed"]
_ORDER: tuple[Status, ...] = ("broken", "slower", "faster", "mended", "same", "untimed")


class Subject(Record):
    problem: str
    inputs: str
    contender: str
    device: str


class Change(Subject):
    status: Status
    """"broken" and "slower" are regressions."""
    clock: Clock = "device"
    """Which time `old_us` and `new_us` hold."""
    old_us: Estimate | None = None
    new_us: Estimate | None = None
    ratio: float | None = None
    """New over old."""
    detail: str = ""


class Comparison(Record):
    regressions: int
    threshold: float
    """As a fraction, like `wall_threshold`."""
    wall_threshold: float
    rows: list[Change]
    """The worst first."""
    only_old: list[Subject]
    only_new: list[Subject]
    differences: list[str]
    """What else is not the same on the two sides, and may explain a change."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Bar:
    """What a change of time must clear."""

    threshold: float
    standard_errors: float

    def verdict(self, old: Estimate, new: Estimate, clock: Clock) -> Status:
        fast, slow = sorted((old, new), key=lambda time: time.median)
        threshold = self.threshold + WALL_ALLOWANCE * (clock == "wall")
        # The ends of the two 95% intervals that face each other give the standard errors.
        error = math.hypot(fast.high - fast.median, slow.median - slow.low) / 1.96
        least = max(fast.median * threshold, LEAST_US, self.standard_errors * error)
        if fast.high >= slow.low or slow.median - fast.median <= least:
            return "same"
        return "slower" if slow is new else "faster"


Pair = tuple[Measurement, Measurement]


def compare_results(
    old: Sequence[Measurement],
    new: Sequence[Measurement],
    threshold: float,
    across_devices: bool = False,
) -> Comparison:
    """Of several records of one contender on one side, the newest counts."""
    old, new = current(old, [*old, *new]), current(new, [*new, *old])
    pairs = list(_pairs(old, new, across_devices))
    if not pairs:
        raise InputError(
            "The two sides have no problem, inputs and contender in common. "
            f"OLD has {_example(old)}, and NEW has {_example(new)}."
        )
    bar = _Bar(threshold, NormalDist().inv_cdf(1 - _FALSE_ALARMS / (2 * len(pairs))))
    rows = [_change(before, after, bar) for before, after in pairs]
    rows.sort(key=lambda row: (_ORDER.index(row.status), -abs(math.log(row.ratio or 1))))
    matched_old, matched_new = ({id(pair[side]) for pair in pairs} for side in (0, 1))
    return Comparison(
        regressions=sum(row.status in ("broken", "slower") for row in rows),
        threshold=threshold,
        wall_threshold=round(threshold + WALL_ALLOWANCE, 12),
        rows=rows,
        only_old=[_subject(record) for record in old if id(record) not in matched_old],
        only_new=[_subject(record) for record in new if id(record) not in matched_new],
        differences=[*_differences(pairs), *_drift(pairs, threshold)],
    )


def _example(records: Sequence[Measurement]) -> str:
    if not records:
        return "no record"
    first = records[0]
    more = f" and {len(records) - 1:,} more" * (len(records) > 1)
    return f"{first.contender} on {first.case.problem} {inputs_of(first.case)}".rstrip() + more


def _subject(record: Measurement) -> Subject:
    return Subject(
        problem=record.case.problem,
        inputs=inputs_of(record.case),
        contender=record.contender,
        device=device_of(record.machine),
    )


def _pairs(old: Sequence[Measurement], new: Sequence[Measurement], across: bool) -> Iterator[Pair]:
    sides: dict[object, tuple[dict[str, Measurement], ...]] = defaultdict(lambda: ({}, {}))
    for side, records in enumerate((old, new)):
        for record in records:
            sides[record.case.key, record.contender][side][device_of(record.machine)] = record
    for before, after in sides.values():
        if shared := [device for device in before if device in after]:
            yield from ((before[device], after[device]) for device in shared)
        elif before and after:
            devices = f"OLD is from {' and '.join(before)}, and NEW from {' and '.join(after)}"
            if not across:
                raise InputError(
                    f"The records are from different devices: {devices}. "
                    "Pass --across-devices to compare them all the same."
                )
            if len(before) > 1 or len(after) > 1:
                raise InputError(f"It is not clear which devices to compare: {devices}. Keep one.")
            yield from zip(before.values(), after.values(), strict=True)


def _fault(record: Measurement) -> str | None:
    """What is the matter with it, if anything. Having no GPU to time on is no fault of its own."""
    if record.checked == "unverifiable" and not record.flags:
        return "unverifiable"
    passed = record.checked in ("correct", "baseline") and not record.flags
    return None if passed and record.machine.kind == "none" else absence(record)


def _change(old: Measurement, new: Measurement, bar: _Bar) -> Change:
    subject = _subject(new).model_dump()
    was, now = _fault(old), _fault(new)
    lost_time = time_of(old) and not time_of(new)
    lost_verdict = old.checked == "correct" and new.checked in ("wrong", "unverifiable")
    old_state, new_state = was or _state(old), now or _state(new)
    states = f"Still {new_state}" if old_state == new_state else f"Was {old_state}, now {new_state}"
    story = ": ".join(filter(None, [states, "; ".join(reasons(new))])).removesuffix(".") + "."
    if now and (lost_time or lost_verdict or not was) and not _only_checked_now(old, new):
        return Change(**subject, status="broken", old_us=time_of(old), detail=story)
    timed = [
        Change(
            **subject,
            status=bar.verdict(before, after, clock),
            clock=clock,
            old_us=before,
            new_us=after,
            ratio=after.median / before.median,
        )
        for clock in _clocks(old, new)
        if (before := time_of(old, clock)) and (after := time_of(new, clock))
    ]
    if timed:
        return min(timed, key=lambda change: _ORDER.index(change.status))
    status: Status = "mended" if was and not now else "untimed"
    return Change(**subject, status=status, new_us=time_of(new), detail=story)


def _only_checked_now(old: Measurement, new: Measurement) -> bool:
    """A check that cannot decide is no loss to a contender that had none before."""
    return old.checked == "unchecked" and new.checked == "unverifiable" and bool(time_of(new))


def _state(record: Measurement) -> str:
    return "timed" if time_of(record) else record.checked


def _clocks(old: Measurement, new: Measurement) -> tuple[Clock, ...]:
    """Wall time counts too, and first, where the caller waits for the host and not the device."""
    for record in (old, new):
        device, wall = time_of(record), time_of(record, "wall")
        if device and wall and wall.median > HOST_BOUND * device.median:
            return "wall", "device"
    return ("device",)


def _differences(pairs: Sequence[Pair]) -> Iterator[str]:
    changed: Counter[str] = Counter()
    references: dict[str, None] = {}
    for old, new in pairs:
        before, after = _setup(old), _setup(new)
        for name in before | after:
            if before.get(name) != after.get(name):
                values = [side.get(name) or "not recorded" for side in (before, after)]
                changed[f"{name} was {values[0]}, and is {values[1]}"] += 1
        if old.case.sha256 and new.case.sha256 and old.case.sha256 != new.case.sha256:
            references[new.case.problem] = None
        if old.checked == "correct" and new.checked == "unchecked" and not new.gap:
            changed["NEW was not checked"] += 1
        for side, own, other in ("OLD", old, new), ("NEW", new, old):
            notes = (note.rstrip(".") for note in own.notes if note not in other.notes)
            changed.update(f"{side} notes: {note}" for note in notes)
    for text, count in changed.items():
        yield f"{text} ({counted(count, 'row')})." if count < len(pairs) else f"{text}."
    if references:
        more = f" and {len(references) - 8:,} more" * (len(references) > 8)
        yield f"The reference's source changed: {', '.join(list(references)[:8])}{more}."


def _setup(record: Measurement) -> dict[str, str | None]:
    machine = record.machine
    hardware = {"The device": device_of(machine), "The driver": machine.driver}
    return {**hardware, **machine.versions, **record.precision}


def _drift(pairs: Sequence[Pair], threshold: float) -> Iterator[str]:
    """Eager is the control: no change of a candidate moves it."""
    ratios = [
        after.median / before.median
        for old, new in pairs
        if new.contender == EAGER and (before := time_of(old)) and (after := time_of(new))
    ]
    if ratios and abs(median(ratios) - 1) > max(threshold, 0.02):
        yield (
            f"Eager's own time moved by {median(ratios) - 1:+.0%} (the median of "
            f"{counted(len(ratios), 'row')}), which points to the machine or PyTorch."
        )
