"""Records as a CSV table, one row each."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path

from tritonize.records.measurement import Measurement
from tritonize.records.timing import COMPILED, EAGER
from tritonize.report.contests import Entry, entries, time_of
from tritonize.report.saving import save
from tritonize.report.wording import printable

_LIBRARIES = ("tritonize", "python", "torch", "triton", "cuda", "cudnn")
_BASELINES = {"eager": EAGER, "compile": COMPILED}


def write_csv(path: Path, measurements: Sequence[Measurement]) -> None:
    """Every record, old runs included. A figure that was not measured is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    for index, entry in enumerate(entries(measurements, measurements)):
        row = _row(entry)
        if index == 0:
            writer.writerow(row)
        writer.writerow(map(_cell, row.values()))
    save(path, text.getvalue())


def _row(entry: Entry) -> dict[str, object]:
    record = entry.record
    case, machine, roofline = record.case, record.machine, record.roofline
    row: dict[str, object] = {
        "problem": case.problem,
        "inputs": " ".join(case.inputs),
        "elements": case.elements,
        "contender": record.contender,
        "checked": record.checked,
        "trusted": time_of(record) is not None,
    }
    for clock, time in (("device", record.device_us), ("wall", record.wall_us)):
        row[f"{clock}_us"] = time and time.median
        row[f"{clock}_us_low"] = time and time.low
        row[f"{clock}_us_high"] = time and time.high
        row[f"{clock}_samples"] = time and time.count
    for name, baseline in _BASELINES.items():
        ratio = entry.speedup(baseline)
        row[f"speedup_{name}"] = ratio and ratio.value
        row[f"outcome_{name}"] = ratio and ratio.outcome
    return row | {
        "peak_bytes": record.peak_bytes,
        "compile_seconds": record.compile_seconds,
        "bound": roofline and roofline.bound,
        "floor_us": roofline and roofline.floor_us,
        "share_of_bound": record.share_of_bound,
        "compulsory_bytes": roofline and roofline.costs.compulsory_bytes,
        "flops": roofline and sum(roofline.costs.flops.values()),
        "gap": record.gap,
        "flags": " | ".join(f"{flag.kind}: {flag.detail}" for flag in record.flags),
        "notes": " | ".join(record.notes),
        "torch_ops": " ".join(record.torch_ops),
        "tf32": case.tf32,
        "autocast": case.autocast,
        "eval": case.eval,
        "backward": case.backward,
        "precision": " ".join(f"{name}={value}" for name, value in record.precision.items()),
        "device": machine.device,
        "device_kind": machine.kind,
        "threads": machine.threads,
        "driver": machine.driver,
        **{f"{name}_version": machine.versions.get(name) for name in _LIBRARIES},
        "seed": record.seed,
        "run": record.run,
        "date": record.date,
        "reference_sha256": case.sha256,
        "candidate_sha256": record.sha256,
        "pattern": record.llm and record.llm.pattern,
        "replies": record.llm and " ".join(reply.verdict for reply in record.llm.replies),
        "input_tokens": record.llm and record.llm.input_tokens,
        "output_tokens": record.llm and record.llm.output_tokens,
        "unanswered": record.unanswered,
    }


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, quoted or not.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
