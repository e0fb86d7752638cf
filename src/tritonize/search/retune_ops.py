"""Tune the attention kernels of `ops`, driven from a process that need not import torch."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tritonize.errors import InputError, TritonizeError
from tritonize.measure import WORKER_ENV
from tritonize.records.files import replace_file
from tritonize.records.retuning import Config, Retuning
from tritonize.records.tuned_ops import (
    DamagedTableError,
    NewerTableError,
    OpsTable,
    empty_table,
    read_table,
    table_path,
)
from tritonize.search.choosing import Sample, agreeing, grouped
from tritonize.search.retune import machine_of, stepper, taking_turns
from tritonize.search.table import Key
from tritonize.search.workloads import Workload
from tritonize.worker import Worker


def retune_ops(
    workloads: Sequence[Workload],
    *,
    progress: Callable[[str], None] = lambda step: None,
    isolate: bool = True,
    device: str = "cuda",
) -> Retuning:
    """The table in the cache folder is written once, at the end, or not at all."""
    start, path, notes = time.monotonic(), table_path(), []
    with Worker(WORKER_ENV if isolate else {}, isolate) as worker:
        machine = machine_of(worker, path)
        step, where = stepper(worker, "trying_ops", path), (machine["gpu"], device)
        _require_writable(path)
        timed, _ = _read(path, machine["triton_version"])
        progress("Compiling")
        step("compile_all", workloads, *where)
        sizes: dict[Workload, list[Sample]] = {}
        for workload in workloads:
            progress(f"Timing {workload}")
            if (found := step("time_workload", workload, *where)) is None:
                notes.append(f"{workload} did not fit in the GPU's memory.")
            else:
                sizes[workload] = found
        samples = [sample for each in sizes.values() for sample in each]
        if not (choices := grouped(samples, notes)):
            raise InputError(" ".join(["Nothing was tuned.", *notes]))
        progress("Comparing results")
        # As one group, so that all that must be compiled for it is compiled at once.
        picks = agreeing(
            choices, {tuple(sizes): samples}, lambda *what: step("disagreeing", *what, *where)
        )
    if picks:
        notes += _enter(path, timed, picks)
    return Retuning(
        file=str(path),
        **machine,
        written=bool(picks),
        edited=False,
        entries=[choice.outcome() for choice in choices.values()],
        notes=notes,
        seconds=time.monotonic() - start,
    )


def _require_writable(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path.parent} is not writable. Set TRITONIZE_CACHE_DIR to a folder.")


def _read(path: Path, triton_version: str) -> tuple[OpsTable, str | None]:
    """The table, and what is wrong with the file."""
    try:
        return read_table(path, triton_version), None
    except DamagedTableError as error:
        return empty_table(triton_version), str(error)
    except NewerTableError as error:
        raise InputError(f"{error}. Upgrade, or set TRITONIZE_CACHE_DIR elsewhere.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Remove it, or make it readable.") from None


def _enter(path: Path, timed: OpsTable, picks: Mapping[Key, Config]) -> list[str]:
    """Merge into the file as it is now, which another GPU's run may have changed. Gives notes."""
    with taking_turns(path.resolve().parent):
        (now, damage), notes = _read(path, timed.triton), []
        if any(now.entries().get(key) != timed.entries().get(key) for key in picks):
            raise TritonizeError(
                f"{path} changed while it was being tuned, so nothing was entered. "
                "Run the command again."
            )
        if damage:  # It may be one typing error away from someone's work.
            copy = path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}.json")
            replace_file(copy, path.read_bytes())
            notes.append(f"The table was begun again, since {damage}. The old one is {copy}.")
        for key, config in picks.items():
            now.enter(key, config)
        replace_file(path, now.encoded())
    return notes
