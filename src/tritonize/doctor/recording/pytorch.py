"""Record an unchanged PyTorch program, through a hook that every Python of its command loads."""

import json
import os
import signal
from pathlib import Path
from typing import Any

from tritonize.doctor.recording import steady
from tritonize.doctor.recording.hook.windows import LOOP_EVENTS
from tritonize.doctor.recording.running import Ending, Recorded, Say, must_finish, skip_seconds

MAX_EVENTS = 60_000
STRAGGLER_SECONDS = 20.0
"""How long to wait for other processes, once one has its trace."""

_STARTUP = Path(__file__).parent / "hook" / "startup"


class Hooked:
    """The hook's folder, in which each process keeps its state and its best trace."""

    def __init__(self, folder: Path, say: Say) -> None:
        self._folder, self._say = folder, say
        self._first_done: float | None = None
        self._reported = 0.0

    def environment(self) -> dict[str, str]:
        skip_seconds()  # The hook reads it, and could not complain.
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        return {
            "PYTHONPATH": os.pathsep.join(paths),
            "TRITONIZE_RECORD_FOLDER": str(self._folder),
            # CUDA graphs crash a CUPTI that was torn down between two windows.
            "TEARDOWN_CUPTI": "0",
            "KINETO_LOG_LEVEL": os.environ.get("KINETO_LOG_LEVEL", "6"),
        }

    @property
    def imported_torch(self) -> bool:
        return any(self._folder.glob("*.state"))

    def enough(self, seconds: float) -> signal.Signals | None:
        states = [state for state in self._states() if not state.get("exited")]
        if not any(state["done"] for state in states):
            self._first_done = None
            if seconds > self._reported + 60:
                self._reported = seconds
                self._say("No steady loop yet. Ctrl-C diagnoses what there is.")
            return None
        self._first_done = self._first_done or seconds
        waiting = any(state.get("working") and not state["done"] for state in states)
        if must_finish():
            return None
        if waiting and seconds < self._first_done + STRAGGLER_SECONDS:
            return None
        self._say("That is enough: stopping the command.")
        return signal.SIGTERM

    def collect(self, folder: Path, ending: Ending) -> Recorded | None:
        """None if no process left a trace that is worth reading."""
        abouts = {path: _load(path) for path in sorted(self._folder.glob("*.about"))}
        found = {path.with_suffix(".trace"): about for path, about in abouts.items() if about}
        loops = {path: about for path, about in found.items() if about["events"] >= LOOP_EVENTS}
        chosen = loops if loops or ending.failed else found
        if not chosen:
            return None
        paths: list[Path] = []
        notes = []
        for source, about in sorted(chosen.items(), key=lambda item: item[1]["rank"] or 0):
            name = "trace" if about["rank"] is None else f"rank{about['rank']}"
            path = folder / f"{name}.json"
            paths.append(folder / f"{name}-{source.stem}.json" if path in paths else path)
            notes.append(_finish(source, about, paths[-1]))
        others = f" So were {len(paths) - 1} more processes." if len(paths) > 2 else ""
        others = " So was one more process." if len(paths) == 2 else others
        return Recorded(paths, [notes[0] + others, *self._errors(), *ending.notes()])

    def why_nothing(self) -> str:
        if errors := self._errors():
            return errors[0]
        if self.imported_torch:
            return (
                "The command imported torch, but no op was recorded. On a machine with a GPU, "
                "recording starts when CUDA does: for work on the CPU, set CUDA_VISIBLE_DEVICES= "
                "or use `--with perf`."
            )
        if (self._folder / "python").exists():
            return (
                "No Python that the hook reached imported torch. If a script sets PYTHONPATH, "
                "have it keep `:$PYTHONPATH`. Otherwise try `--with nsys` or `--with perf`."
            )
        return (
            "The command started no Python that reads our PYTHONPATH: `-I`, `-E`, `-S`, a "
            "container or a script that sets it hides the hook. Try `--with nsys` or `--with perf`."
        )

    def _states(self) -> list[dict[str, Any]]:
        return [state for path in self._folder.glob("*.state") if (state := _load(path))]

    def _errors(self) -> list[str]:
        errors = {state["error"] for state in self._states() if "error" in state}
        return [f"PyTorch's profiler failed: {error[:300]}" for error in sorted(errors)]


def _finish(source: Path, about: dict[str, Any], path: Path) -> str:
    """Write the trace to be read, and say what it holds."""
    trace = None if about.get("theirs") else _load(source)
    if trace is None:
        source.replace(path)
        whose = "the program's own profiler" if about.get("theirs") else "PyTorch's profiler"
        return f"The program was recorded by {whose}."
    base_ns = trace.get("baseTimeNanoseconds", 0)
    events = [event for event in trace["traceEvents"] if event.get("cat") != "Trace"]
    spans = [event for event in events if event.get("ph") == "X"]
    starts = sorted(event["ts"] for event in spans) or [0.0]
    first, end = starts[0], max((event["ts"] + event["dur"] for event in spans), default=0.0)
    # Past its end, a window holds only the wait for the profiler to stop, here or in another rank.
    if about["end_ns"]:
        end = min(end, (about["end_ns"] - base_ns) / 1e3)
    if len(starts) > MAX_EVENTS:
        end = min(end, starts[MAX_EVENTS])
    events = steady.between(events, first, end)
    ops = steady.outermost_ops(events)
    notes = [((when - base_ns) / 1e3, frame) for when, frame in about["lines"]]
    events += steady.line_events([op for op in ops if op["tid"] == op["pid"]], notes)
    loop = steady.loop_start(ops)
    start = first if loop is None else loop
    trace["traceEvents"] = events if loop is None else steady.between(events, start, end)
    if about["rank"] is not None:
        trace.setdefault("distributedInfo", {"rank": about["rank"]})
    path.write_text(json.dumps(trace))
    length, skipped = max(end - start, 0) / 1e6, about["after_seconds"] + (start - first) / 1e6
    said = f"The program was recorded for {length:.3g} s with PyTorch's profiler"
    if loop is None and not about["warm"]:
        return f"{said}. No loop was seen, so this includes the cost of first calls."
    return f"{said}, after {skipped:.3g} s of warming up."


def _load(path: Path) -> Any:
    """None for a file that was cut short, or that a locale has made into something else."""
    try:
        return json.loads(path.read_bytes().decode(errors="replace"), strict=False)
    except (OSError, ValueError):
        return None
