"""Tune a generated file again, driven from a process that need not import torch."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritonize.errors import InputError, TritonizeError
from tritonize.measure import WORKER_ENV
from tritonize.problem.errors import shown
from tritonize.problem.spec import ProblemSpec
from tritonize.records.files import replace_file
from tritonize.records.retuning import Config, Retuning
from tritonize.records.stamp import provenance
from tritonize.search.choosing import Choice, Sample, agreeing, grouped
from tritonize.search.table import Key, TabledFile
from tritonize.worker import Worker, WorkerError

_SECONDS_A_SIZE = 600.0
_OWN_TABLE = "ATTENTION_CONFIGS"


def retune(
    specs: Sequence[ProblemSpec],
    *,
    progress: Callable[[str], None] = lambda step: None,
    isolate: bool = True,
    device: str = "cuda",
) -> Retuning:
    """`specs` are one file at several sizes. It is written once, at the end, or not at all."""
    start, path = time.monotonic(), specs[0].path
    assert path is not None
    file, notes = _read(path), []
    if b"check_backward(" in file.data and not specs[0].settings.backward:
        notes.append("The backward kernels were not tuned. Add --backward for those.")
    if not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
        raise InputError(f"{shown(path)} or its folder is not writable. Tune a copy.")
    with Worker(WORKER_ENV if isolate else {}, isolate) as worker:
        machine, step = machine_of(worker, path), stepper(worker, "trying", path)
        sizes: dict[ProblemSpec, list[Sample]] = {}
        for number, spec in enumerate(specs, 1):
            progress(f"Timing size {number} of {len(specs)}")
            samples = step("time_size", spec, file.names, machine["gpu"], device)
            if samples is None:
                notes.append(f"{_described(spec)} did not fit in the GPU's memory.")
            sizes[spec] = samples or []
        choices = _choices([sample for each in sizes.values() for sample in each], file, notes)
        if _OWN_TABLE.encode() in file.data and "attention_launch" not in file.names:
            notes.append(
                f"This file's attention reads only {_OWN_TABLE}, and is not tuned. One that "
                "`tritonize optimize` writes now can be."
            )
        elif not choices:
            raise InputError(" ".join([f"{shown(path)} launched no kernel to tune.", *notes]))
        progress("Comparing results")
        picks = agreeing(
            choices, sizes, lambda spec, some: step("disagreeing", spec, file.names, some, device)
        )
    if picks:
        file = _enter(path, file, picks, machine["gpu"])
    return Retuning(
        file=shown(path),
        **machine,
        written=bool(picks),
        edited=file.edited,
        entries=[choice.outcome() for choice in choices.values()],
        notes=notes,
        seconds=time.monotonic() - start,
    )


def stepper(worker: Worker, module: str, path: Path) -> Callable[..., Any]:
    """Calls by name the functions of a module in this package."""

    def step(name: str, *args: Any) -> Any:
        try:
            return worker.call(f"tritonize.search.{module}:{name}", *args, timeout=_SECONDS_A_SIZE)
        except WorkerError as error:
            raise TritonizeError(f"{shown(path)} is unchanged: {error.cause}") from error

    return step


def machine_of(worker: Worker, path: Path) -> dict[str, Any]:
    if not (machine := stepper(worker, "trying", path)("machine")):
        raise InputError(
            "Tuning needs a GPU, and PyTorch finds none. `tritonize env` says why; "
            "`tritonize port` says what fits without one."
        )
    return machine


def _read(path: Path) -> TabledFile:
    try:
        if provenance(path) == "adopted":
            raise InputError(
                f"{shown(path)} holds a model's or a user's kernels, and has no table to tune. "
                "Run `tritonize optimize` on this GPU with it as --candidate."
            )
        return TabledFile(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{shown(path)}: {error.strerror}. Check the path.") from None


def _described(spec: ProblemSpec) -> str:
    parts = [*spec.inputs, *(f"{name}={value}" for name, value in spec.constants)]
    return " ".join(parts) or "get_inputs()"


def _choices(samples: list[Sample], file: TabledFile, notes: list[str]) -> dict[Key, Choice]:
    choices = grouped(samples, notes)
    for key, choice in choices.items():
        first = choice.samples[0]
        if not first.contenders:
            notes.append(f"{key[0]} has no other configuration to try at {key[2]}.")
        elif first.listed and file.entries.get(key) != first.in_use:
            choice.locked = True
            notes.append(f"The entry for {key[0]} at {key[2]} is computed, so it was left alone.")
    notes[:] = dict.fromkeys(notes)
    return choices


def _enter(path: Path, timed: TabledFile, picks: Mapping[Key, Config], gpu: str) -> TabledFile:
    """Merge into the file as it is now, which another GPU's run or a comment may have changed."""
    with taking_turns(path.resolve().parent):
        now = _read(path)
        if now.code() != timed.code() or any(
            now.entries.get(key) != timed.entries.get(key) for key in picks
        ):
            raise TritonizeError(
                f"{shown(path)} changed while it was being tuned, so nothing was entered. "
                "Run the command again."
            )
        remark = (
            f"Later, `tritonize tune` timed entries of {now.names['TUNED']} on an {gpu}, and "
            "compared their results with the defaults'. What optimize checked and measured is "
            "older than those entries."
        )
        replace_file(path, now.merged(picks, remark), expected=now.data)
    return now


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """The folder is locked, since the file itself is replaced. Not every file system can."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
