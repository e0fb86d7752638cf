"""Records set side by side: who met on which case, and the ratios that may be drawn from that."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tritonize.measure.estimate import Outcome, compare
from tritonize.records.measurement import BASELINES, Case, Checked, Measurement
from tritonize.records.store import device_of, is_time, latest, moment
from tritonize.records.timing import EAGER, Estimate

Clock = Literal["device", "wall"]


@dataclass(frozen=True)
class Ratio:
    """How many times as fast. The interval sets the far ends of two intervals together."""

    value: float
    low: float
    high: float
    outcome: Outcome


@dataclass(frozen=True)
class Entry:
    """A record, with the baselines that were timed in its own run."""

    record: Measurement
    baselines: dict[str, Measurement]

    def speedup(self, baseline: str = EAGER, clock: Clock = "device") -> Ratio | None:
        ours, theirs = time_of(self.record, clock), time_of(self.baselines.get(baseline), clock)
        if ours is None or theirs is None:
            return None
        return Ratio(
            theirs.median / ours.median,
            theirs.low / ours.high,
            theirs.high / ours.low,
            compare(ours, theirs),
        )


@dataclass(frozen=True)
class Contest:
    """The newest record of each contender, for one case on one device."""

    case: Case
    entries: dict[str, Entry]


def time_of(record: Measurement | None, clock: Clock = "device") -> Estimate | None:
    """The time, if it may be believed. Every figure that is drawn or pooled comes through here."""
    if record is None or not record.trusted:
        return None
    time = record.device_us if clock == "device" else record.wall_us
    if time is None or not all(map(is_time, (time.median, time.low, time.high))):
        return None
    low, high = min(time.low, time.median), max(time.high, time.median)
    if (low, high) == (time.low, time.high):
        return time
    return time.model_copy(update={"low": low, "high": high})


def verdict_of(record: Measurement) -> Checked:
    """Wrong results while it was timed outweigh a check that it passed before."""
    return "wrong" if any(flag.kind == "outputs" for flag in record.flags) else record.checked


def entries(records: Iterable[Measurement], among: Sequence[Measurement]) -> list[Entry]:
    # A baseline that a later run replaced is still the one to hold its own run's records against.
    baselines: dict[object, dict[str, Measurement]] = defaultdict(dict)
    for record in among:
        if record.contender in BASELINES:
            baselines[_run(record)][record.contender] = record
    return [Entry(record, baselines[_run(record)]) for record in records]


def current(records: Sequence[Measurement], among: Sequence[Measurement]) -> list[Measurement]:
    """The newest records.

    A suite's task that failed before its inputs were known takes the case that the task has in
    other records `among` these. Else it would neither replace a success nor be replaced by one.
    """
    cases = {_task(m): m.case for m in among if m.task and m.case.inputs}
    return latest(
        [
            m.model_copy(update={"case": cases[_task(m)]})
            if m.gap and not m.case.inputs and _task(m) in cases
            else m
            for m in records
        ]
    )


def without_former_inputs(records: Sequence[Measurement]) -> list[Measurement]:
    """One suite's records, less those of inputs that an edit has since taken from a problem."""
    stated = sorted((m for m in records if m.task and m.case.inputs), key=moment)
    now = {(_task(m), device_of(m.machine)): m.case.inputs for m in stated}
    former = {id(m) for m in stated if m.case.inputs != now[_task(m), device_of(m.machine)]}
    return [record for record in records if id(record) not in former]


def _task(record: Measurement) -> tuple[object, ...]:
    """Its name and settings, without the hash that follows every edit."""
    case = record.case
    return record.task.rpartition("@")[0], *case.modes


def contests_by_device(measurements: Sequence[Measurement]) -> dict[str, list[Contest]]:
    """Devices and cases keep the order in which they first appear."""
    found: dict[str, dict[object, Contest]] = defaultdict(dict)
    for entry in entries(current(measurements, measurements), measurements):
        record = entry.record
        cases = found[device_of(record.machine)]
        contest = cases.setdefault(record.case.key, Contest(record.case, {}))
        contest.entries[record.contender] = entry
    return {device: list(cases.values()) for device, cases in found.items()}


def contenders_of(contests: Iterable[Contest]) -> list[str]:
    """Baselines first, then candidates as they appear."""
    names = dict.fromkeys(name for contest in contests for name in contest.entries)
    return [name for name in BASELINES if name in names] + [
        name for name in names if name not in BASELINES
    ]


def _run(record: Measurement) -> tuple[object, ...]:
    return record.run, record.case.key, device_of(record.machine)
