"""The worker's side of a contest: it holds the contenders, times them and audits them."""

import contextlib
import functools
import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tritonize.errors import TritonizeError
from tritonize.graph.costs import count_costs
from tritonize.measure import timer
from tritonize.measure.audit import Audit
from tritonize.measure.ceilings import ceilings, copy_bandwidth
from tritonize.measure.crowding import watching_cores
from tritonize.measure.describe import case_of, machine
from tritonize.measure.estimate import estimate
from tritonize.measure.heap import keep_freed_memory
from tritonize.measure.options import BenchOptions
from tritonize.measure.quiet import until_quiet
from tritonize.measure.roofline import least_possible_us, roofline
from tritonize.measure.stage import Entry, Gap, Stage
from tritonize.measure.tampering import Seal
from tritonize.measure.timer import Call
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.measurement import AUTOTUNED, BASELINES, Case, Flag, Machine
from tritonize.records.roofline import Costs, MemoryLevel, Roofline
from tritonize.records.timing import COMPILED, EAGER
from tritonize.verify.trial import Candidate

Fields = dict[str, Any]
"""What a contest knows of a `Measurement`."""
Samples = dict[str, list[float]]

_MODES = {COMPILED: None, AUTOTUNED: "max-autotune"}
_DEVICE_SHARE = 0.6
"""Of the time for sampling. Wall time gets the rest."""
_UNACCOUNTED = 1.5
"""Wall time over device and host time together. Throttling in a batch stays below this."""
_LONG_CALL_US = 300.0
"""From here on the host and the events add next to no noise, and a few samples agree."""
_BRIEF_SECONDS = 0.45
_REDIRECTED = "The reference names CUDA. Sending that to the CPU adds to every PyTorch call's time."


class Contest:
    _compiled_before = False

    def __init__(
        self, spec: ProblemSpec, options: BenchOptions, turn_file: Path, isolated: bool = False
    ) -> None:
        """`turn_file` says whose turn it is, for the sake of whoever finds this process dead."""
        self.problem, self.options, self._turn_file = load_problem(spec), options, turn_file
        self._entries: dict[str, Entry | Gap] = {}
        self._flags: dict[str, dict[str, Flag]] = {}
        self._notes: dict[str, list[str]] = {}
        self._roofline: Roofline | None = None
        self._keeps_memory = isolated and options.device == "cpu"
        self._heap_notes: list[str] = []
        self._peaks: dict[str, int] = {}

    def describe(self) -> tuple[Case, Machine]:
        return case_of(self.problem), machine(self.options.device)

    @functools.cached_property
    def stage(self) -> Stage:
        if os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"):
            raise TritonizeError(
                "Nothing is timed in Triton's interpreter. Unset TRITON_INTERPRET."
            )
        if Contest._compiled_before:
            # After a few compilations of one function, torch.compile would silently run it eagerly.
            torch.compiler.reset()
        torch.cuda.empty_cache()
        return Stage(self.problem, self.options.device, self.options.seed)

    def enter(self, name: str, candidate: Candidate | None = None) -> float:
        """Load and compile a contender, unless that is done. Returns the seconds of a call."""
        if self.options.device == "cuda" and not torch.cuda.is_available():
            return 0.0
        stage = self.stage
        self._flags.setdefault(name, {})
        seal, notes = Seal(), self._notes.setdefault(name, [])
        try:
            if name not in self._entries:
                self._entries[name] = self._entry(name, candidate)
            entry = self._entries[name]
            if isinstance(entry, Gap):
                return 0.0
            with stage.running():
                if self._keeps_memory and name not in self._peaks:
                    stage.restore()
                    self._peaks[name] = timer.peak_bytes(entry.thunk, self.options.device)
                return timer.clock(Call(entry.thunk, stage.restore))[1] / 1e6
        finally:
            torch.cuda.empty_cache()  # Others need the memory while this waits for its turn.
            self._mend_clocks(name, seal)
            if (changed := seal.mend_flags()) and not notes:
                notes.append(f"Its change to {', '.join(changed)} was undone.")

    def _entry(self, name: str, candidate: Candidate | None) -> Entry | Gap:
        if candidate is not None:
            return self.stage.candidate(candidate)
        Contest._compiled_before |= name != EAGER
        return self.stage.compiled(_MODES[name]) if name in _MODES else self.stage.eager

    def calibrate(self) -> str | None:
        """Find the roofline and set up the heap, with the device idle. Returns the GPU's UUID."""
        stage, on_gpu = self.stage, self.options.device == "cuda"
        if on_gpu:
            until_quiet()
        limits = ceilings(stage.device)
        if on_gpu:  # Bandwidth drifts, and is quick to measure beside the contenders.
            memory = MemoryLevel(name="memory", bytes=None, gb_per_s=copy_bandwidth())
            limits = limits.model_copy(update={"memory": [*limits.memory[:-1], memory]})
        self._roofline = roofline(self._costs(), limits, warm=not on_gpu)
        if self._keeps_memory:
            peak = max(self._peaks.values(), default=0)
            self._heap_notes = keep_freed_memory(self._roofline.costs.bytes_read + peak)
        return f"GPU-{torch.cuda.get_device_properties().uuid}" if on_gpu else None

    def run(self, names: Sequence[str]) -> dict[str, Fields]:
        """Time these contenders, which have been entered."""
        entries = {name: e for name in names if isinstance(e := self._entries[name], Entry)}
        fields = {
            name: {"gap": e.reason} for name in names if isinstance(e := self._entries[name], Gap)
        }
        with self.stage.running(), self._turn_file.open("wb", buffering=0) as self._turn:
            self._seal = Seal()
            self._take_turn(EAGER)
            fields |= self._measure(entries)
            while unruly := self._unruly(entries):  # Their work ran into the others' time.
                entries = {name: entry for name, entry in entries.items() if name not in unruly}
                fields |= self._measure(entries)
            self._take_turn(EAGER)
            shared = {
                "roofline": self._roofline,
                "precision": self._seal.precision(self.options.device),
            }
        return {name: found | shared for name, found in fields.items()}

    def repeat(self, name: str, count: int) -> None:
        """For a caller with a clock of its own."""
        with self._alone(name) as thunk:
            timer.clock(Call(thunk), count)

    def time_again(self, name: str) -> float:
        """The microseconds of a few more calls together, found as those of `run` were."""
        calls = itertools.count()
        with self._alone(name) as thunk:
            samples = timer.wall_times({name: lambda: (next(calls), thunk())}, 0.05)[name]
            return next(calls) * estimate([statistics.fmean(samples)]).median

    @contextlib.contextmanager
    def _alone(self, name: str) -> Iterator[timer.Thunk]:
        entry = self._entries[name]
        assert isinstance(entry, Entry)
        seal = Seal()
        with self.stage.running():
            yield entry.thunk
        seal.mend_clocks()
        seal.mend_flags()

    def _unruly(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if "unfinished" in self._flags[name]]

    def _costs(self) -> Costs:
        stage = self.stage
        try:
            with stage.running():
                return count_costs(stage.step, stage.inputs)
        except Exception:  # out of memory, say
            return Costs(bytes_read=0, bytes_written=0, flops={}, uncounted=["all of them"])
        finally:
            stage.restore()

    def _measure(self, entries: Mapping[str, Entry]) -> dict[str, Fields]:
        stage, brief = self.stage, self._is_brief(entries)
        seconds = min(self.options.seconds, _BRIEF_SECONDS) if brief else self.options.seconds
        audit = Audit(stage, brief) if EAGER in entries else None
        calls = {name: self._call(name, entry, audit) for name, entry in entries.items()}
        with contextlib.ExitStack() as stack:
            crowding = stack.enter_context(watching_cores()) if self.options.device == "cpu" else []
            device = self._clock(calls, _DEVICE_SHARE * seconds)
            wall = timer.wall_times(calls, (1 - _DEVICE_SHARE) * seconds)
        shared_notes = self._heap_notes + crowding + [_REDIRECTED] * stage.redirected
        medians = {name: statistics.median(samples) for name, samples in device.items()}
        candidates = [name for name in entries if name not in BASELINES]
        notes = self._audit(audit, {name: entries[name] for name in candidates})
        for name in [] if self._unruly(entries) else candidates:
            self._take_turn(name)
            self._account(name, calls[name], medians, statistics.median(wall[name]))

        def fields(name: str) -> Fields:
            assert self._roofline is not None
            calls[name].before()
            return {
                "peak_bytes": timer.peak_bytes(entries[name].thunk, self.options.device),
                "device_us": estimate(device[name]),
                "wall_us": estimate(wall[name]),
                "device_samples": [round(sample, 3) for sample in device[name]],
                "wall_samples": [round(sample, 3) for sample in wall[name]],
                "us_by_threads": self._by_threads(name, calls[name]),
                "compile_seconds": entries[name].first_call_seconds,
                "share_of_bound": self._roofline.share(medians[name]),
                "flags": list(self._flags[name].values()),
                "notes": self._notes[name] + notes * (name in candidates) + shared_notes,
            }

        found = {name: fields(name) for name in entries}
        if audit:
            audit.fresh.reset()
        return found

    def _is_brief(self, entries: Mapping[str, Entry]) -> bool:
        """Whether that is wanted, and every contender keeps the GPU busy for long."""
        if not (self.options.brief and self.options.device == "cuda" and entries):
            return False
        busy_us = []
        for name, entry in entries.items():
            self._take_turn(name)
            call = Call(entry.thunk, self.stage.restore)
            timer.clock(call)  # This one waits for its memory.
            host_us, all_us = timer.clock(call)
            busy_us.append(all_us - host_us)
        self._take_turn(EAGER)
        return min(busy_us) >= _LONG_CALL_US

    def _call(self, name: str, entry: Entry, audit: Audit | None) -> Call:
        def before() -> None:
            self._take_turn(name)
            audit.refresh() if audit else self.stage.restore()

        def after(result: object) -> None:
            if audit:
                audit.note(name, result)
                audit.join_threads()
            self._mend_clocks(name, self._seal)
            if changed := self._seal.mend_flags():
                detail = f"It changes {', '.join(changed)} when it is called."
                self._flag(name, Flag(kind="settings", detail=detail))

        return Call(entry.thunk, before, after)

    def _clock(self, calls: Mapping[str, Call], budget: float) -> Samples:
        if self.options.device == "cpu":
            return timer.cpu_times(calls, budget)
        assert self._roofline is not None
        costs = self._roofline.costs
        dirty = timer.dirty_bytes(costs.bytes_read, costs.bytes_written)
        return timer.device_times(calls, budget, dirty)

    def _audit(self, audit: Audit | None, candidates: Mapping[str, Entry]) -> list[str]:
        """Flags what the timed calls show, and returns notes on what they could not."""
        if audit is None or not candidates:
            return ["Its timed results were not compared: eager PyTorch gave none."]
        self._take_turn(EAGER)
        repeatable = audit.repeatable
        for name, entry in candidates.items():
            self._take_turn(name)
            flag = audit.laziness(name) or audit.results(name, entry.function)
            flag = flag or audit.lateness(entry.thunk, self._clock)
            self._flag(name, flag or audit.memory(entry.thunk, self._clock))
        notes = {
            "Its timed results were not compared: the reference is random or keeps state.": (
                repeatable
            ),
            "All timed calls had the same values: no others could be made.": audit.fresh.varies,
        }
        return [note for note, fine in notes.items() if not fine]

    def _account(self, name: str, call: Call, medians: Mapping[str, float], wall_us: float) -> None:
        """Flags a time that the device cannot reach, or that the wall clock contradicts."""
        assert self._roofline is not None
        device_us, least_us = medians[name], least_possible_us(self._roofline)
        # Where PyTorch itself beats the floor, it is the floor that is wrong.
        least_us = min([least_us, *(0.8 * medians[n] for n in BASELINES if n in medians)])
        if device_us < least_us:
            detail = (
                f"{device_us:,.1f} us is less than the {least_us:,.1f} us that the reference's "
                "bytes and FLOPs need on this device."
            )
            self._flag(name, Flag(kind="below-floor", detail=detail))
        if self.options.device == "cuda" and wall_us > _UNACCOUNTED * device_us:
            host_us = statistics.median(timer.clock(call)[0] for _ in range(5))
            if wall_us > _UNACCOUNTED * (device_us + host_us):
                detail = (
                    f"Its stream is busy for {device_us:,.1f} us, but the whole device for "
                    f"{wall_us:,.1f} us a call: work runs on another stream, or in another "
                    "process on this GPU."
                )
                self._flag(name, Flag(kind="unfinished", detail=detail))

    def _by_threads(self, name: str, call: Call) -> dict[int, float]:
        """Not for torch.compile, which would compile again for each count."""
        if self.options.device != "cpu" or name in _MODES:
            return {}
        most, times = torch.get_num_threads(), {}
        try:
            for count in (1 << power for power in range((most - 1).bit_length())):
                torch.set_num_threads(count)
                plain = Call(call.thunk, self.stage.restore)
                samples = timer.cpu_times({name: plain}, self.options.seconds / 30)[name]
                times[count] = statistics.median(samples)
        finally:
            torch.set_num_threads(most)
        return times

    def _take_turn(self, name: str) -> None:
        os.pwrite(self._turn.fileno(), f"{name}\0".encode(errors="replace"), 0)
        self._seal.mend_clocks()
        self._seal.mend_flags()

    def _mend_clocks(self, name: str, seal: Seal) -> None:
        if replaced := seal.mend_clocks():
            self._flag(name, Flag(kind="timer", detail=f"It replaces {', '.join(replaced)}."))

    def _flag(self, name: str, flag: Flag | None) -> None:
        if flag and name not in BASELINES:
            self._flags[name].setdefault(flag.kind, flag)
