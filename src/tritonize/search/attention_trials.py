"""Time and compare configurations of the attention kernels, for `ops` and for a file alike.

An entry serves a head size, and not a size class. It is tried by putting it in the table.
"""

import contextlib
import functools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from unittest import mock

import torch

from tritonize.errors import InputError
from tritonize.launches.compile import precompile
from tritonize.launches.record import Launch, record_launches
from tritonize.measure.timer import device_times
from tritonize.records.retuning import Config
from tritonize.search.agreement import poisoning, same_rows
from tritonize.search.attention_cases import (
    BACKWARD,
    FORWARD,
    PAGED,
    Call,
    Case,
    Home,
    awkward_cases,
)
from tritonize.search.choosing import Sample
from tritonize.search.table import Key

_SECONDS_A_CASE = 0.25
_SETTINGS = {
    FORWARD: ("ROWS", "KEYS", "num_warps", "num_stages"),
    BACKWARD: ("ROWS", "KEYS", "num_warps", "num_stages"),
    PAGED: ("KEYS", "num_warps", "num_stages"),
}
# By the rows of ATTENTION_CONFIGS. They are few, since each takes seconds to compile, and range
# from what fits in 64 KB of shared memory to what needs 227.
CANDIDATES: dict[str, dict[int, list[tuple[int, ...]]]] = {
    FORWARD: {
        128: [(64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2)],
        256: [(64, 64, 4, 2), (128, 32, 4, 3), (128, 64, 4, 2), (128, 64, 8, 3), (128, 128, 8, 3)],
        512: [(64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 8, 2), (128, 64, 8, 2)],
        1024: [(32, 16, 4, 2), (32, 32, 4, 1), (64, 32, 4, 1), (128, 32, 8, 1)],
    },
    BACKWARD: {
        128: [(32, 64, 4, 2), (32, 128, 4, 3), (64, 64, 4, 3), (64, 128, 8, 2)],
        256: [(32, 64, 4, 2), (32, 128, 8, 2), (64, 64, 8, 2), (64, 128, 8, 3)],
        512: [(16, 32, 4, 1), (32, 32, 8, 1), (32, 64, 8, 2)],
        1024: [(16, 16, 4, 1), (16, 32, 8, 1), (32, 32, 8, 1)],
    },
    PAGED: {
        128: [(64, 2, 3), (64, 4, 4), (128, 4, 2), (128, 4, 3)],
        256: [(32, 4, 4), (64, 4, 2), (64, 4, 4), (128, 4, 3)],
        512: [(16, 4, 3), (32, 4, 4), (64, 4, 2), (64, 8, 3)],
        1024: [(16, 4, 3), (32, 4, 2), (32, 8, 3), (64, 8, 2)],
    },
}


def candidates(case: Case) -> list[Config]:
    dim, itemsize = case.head_class
    row = min(max(dim * (8 if itemsize == 4 else 2), 128), 1024)
    names = _SETTINGS[case.kernel]
    return [dict(zip(names, values, strict=True)) for values in CANDIDATES[case.kernel][row]]


@dataclass(frozen=True)
class Trials:
    home: Home
    gpu: str
    device: str

    def key(self, case: Case) -> Key:
        return self.home.names.get(case.kernel, case.kernel), self.gpu, case.head_class

    def compile(self, cases: Iterable[Case]) -> None:
        """All at once, the slowest first."""
        ordered = sorted(cases, key=lambda case: (case.kernel, -case.dtype.itemsize))
        self._precompile((case, [None, {}, *candidates(case)]) for case in ordered)

    def sample(self, case: Case) -> Sample:
        key, call = self.key(case), self._build(case)
        in_use = dict(self.home.table.get(key, {}))
        current, default = self._spelled(case, call, None), self._spelled(case, call, {})
        entries = [in_use | config for config in (current, default, *candidates(case))]
        entries = [entry for k, entry in enumerate(entries) if entry not in entries[:k]]
        timed = [*entries, default] if default not in entries else entries
        thunks, failure = {}, None
        for k, entry in enumerate(timed):
            launches = self._launches(case, call, entry)
            try:
                for launch in launches:
                    _run(launch)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # too much shared memory, say
                failure = failure or error
            else:
                thunks[k] = functools.partial(_run, self._own(case, launches))
        if not thunks:
            raise InputError(f"No configuration of {key[0]} runs on an {self.gpu}: {failure}")
        samples = device_times(thunks, _SECONDS_A_CASE)
        times = {k: statistics.median(each) for k, each in samples.items()}
        default_us = times.get(timed.index(default))
        return Sample(
            key,
            case.extents,
            in_use,
            listed=key in self.home.table,
            before_us=times.get(0) or default_us or max(times.values()),
            default_us=default_us,
            contenders=[(entry, times[k]) for k, entry in enumerate(entries) if k in times],
            label=case.label,
            runs=0 in times,
        )

    def disagreeing(self, cases: Iterable[Case], picks: Mapping[Key, Config]) -> list[Key]:
        """The picks that fail, or differ from the default, in these cases or in awkward ones."""
        changed = []
        for case in cases:
            if pick := picks.get(self.key(case)):
                small = awkward_cases(case)
                if pick != self._spelled(case, self._build(small[0], launching=False), {}):
                    changed += [case, *small]
        changed = list(dict.fromkeys(changed))
        self._precompile((case, [{}, picks[self.key(case)]]) for case in changed)
        wrong = [case for case in changed if not self._agrees(case, picks[self.key(case)])]
        return list(dict.fromkeys(map(self.key, wrong)))

    def _agrees(self, case: Case, pick: Config) -> bool:
        call, results = self._build(case), []
        for entry in (pick, {}):
            try:
                with self._entered(self.key(case), entry), poisoning():
                    results.append(call())
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return bool(results)  # The pick may be there because the default does not fit.
        return all(map(functools.partial(same_rows, dtype=case.dtype), *results))

    def _build(self, case: Case, launching: bool = True) -> Call:
        """A backward pass needs a forward one, whose entry may be the one that does not run."""
        calls: list[Call] = []
        with self._entered(self.key(replace(case, kernel=FORWARD)), {}):
            if launching:
                return case.build(self.home, self.device)
            record_launches(lambda: calls.append(case.build(self.home, self.device)))
        return calls[0]

    def _precompile(self, trials: Iterable[tuple[Case, Sequence[Config | None]]]) -> None:
        def launches() -> Iterator[Launch]:  # one at a time, since each holds its results
            for case, entries in trials:
                with contextlib.suppress(torch.OutOfMemoryError):  # It will raise again.
                    if case.kernel == BACKWARD:
                        forward = replace(case, kernel=FORWARD)
                        yield from self._launches(forward, self._build(forward), {})
                    call = self._build(case, launching=False)
                    for entry in entries:
                        yield from self._launches(case, call, entry)

        precompile(launches())

    @contextlib.contextmanager
    def _entered(self, key: Key, entry: Config | None) -> Iterator[None]:
        """None leaves the table as it is."""
        with mock.patch.dict(self.home.table, {} if entry is None else {key: entry}):
            self.home.launches.clear()
            try:
                yield
            finally:
                self.home.launches.clear()

    def _launches(self, case: Case, call: Call, entry: Config | None) -> list[Launch]:
        with self._entered(self.key(case), entry):
            return record_launches(call)

    def _own(self, case: Case, launches: list[Launch]) -> Launch:
        return next(launch for launch in launches if launch.name == self.key(case)[0])

    def _spelled(self, case: Case, call: Call, entry: Config | None) -> Config:
        launch = self._own(case, self._launches(case, call, entry))
        return {name: (launch.arguments | launch.options)[name] for name in _SETTINGS[case.kernel]}


def _run(launch: Launch) -> None:
    launch.kernel[launch.grid](**launch.arguments, **launch.options)
