"""Time forward with backward beside eager, torch.compile and Liger-Kernel. Needs a GPU.

python benchmarks/training.py [-o FOLDER] [NAME...]

Liger-Kernel is timed if it is installed (pip install liger-kernel). It writes over its inputs and
their gradients, so it is not checked, and has a run of its own against torch.compile.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tritonize.records.benchmark import Benchmark
from tritonize.records.timing import COMPILED, EAGER, TRITON
from tritonize.suite.folder import whole_runs

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
BAR = 1.1
"""For the geometric mean of the speedups over torch.compile."""
SLACK = 1 << 20
"""The bytes within which two peaks are the same: the allocator rounds large blocks by as much."""

# By example: its arguments, and the same call of liger_kernel.transformers.functional.
LIGER = {
    "rms_norm": ("x, weight, eps=1e-6", "liger_rms_norm(x, weight, eps)"),
    "swiglu": ("gate, up", "liger_swiglu(gate, up)"),
    "rotary": ("q, k, cos, sin", "liger_rope(q, k, cos[None], sin[None])"),
    "cross_entropy": ("logits, targets", "liger_cross_entropy(logits, targets).float()"),
}
TITLES = (
    "Example|Eager, us|torch.compile|Triton|Liger|Triton against compile|Liger against compile|"
    "Eager, MiB|torch.compile|Triton|Liger"
)


def tritonize(*arguments: object) -> str:
    line = [sys.executable, "-m", "tritonize", *map(str, arguments), "--backward", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode > 1:  # What is wrong or flagged shows in the records.
        print(f"{' '.join(line)} failed:\n{done.stdout[-2000:]}{done.stderr}", file=sys.stderr)
    return done.stdout if done.returncode < 2 else ""


def liger(name: str, folder: Path, notes: list[str]) -> tuple[str, str, str]:
    """Its time, its speedup over torch.compile and its peak memory."""
    absent = "-", "-", "-"
    if importlib.util.find_spec("liger_kernel") is None:
        return absent
    parameters, call = LIGER[name]
    file = folder / f"{name}_liger.py"
    file.write_text(
        "from liger_kernel.transformers import functional\n\n\n"
        f"def {name}({parameters}):\n    return functional.{call}\n"
    )
    if not (text := tritonize("bench", EXAMPLES / f"{name}.py", file, "--no-check")):
        return absent
    found = json.loads(text)
    found.pop("schema")
    records = {row.contender: row for row in Benchmark.model_validate(found).records}
    theirs, compiled = records[file.stem], records[COMPILED]
    remarks = filter(None, [theirs.gap, *(flag.detail for flag in theirs.flags)])
    notes += [f"Liger-Kernel, {name}: {remark}" for remark in remarks]
    if not (theirs.device_us and compiled.device_us):
        return absent
    time = theirs.device_us.median
    return f"{time:,.1f}", f"{compiled.device_us.median / time:.2f}x", mebibytes(theirs.peak_bytes)


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"only these of {', '.join(LIGER)}")
    parser.add_argument("-o", "--output", type=Path, help="keep the records in this folder")
    options = parser.parse_args()
    if unknown := set(options.names) - LIGER.keys():
        parser.error(f"no such example: {', '.join(sorted(unknown))}")
    print(f"| {TITLES.replace('|', ' | ')} |\n{'|---' * 11}|")
    names, speedups, heavier, notes = options.names or list(LIGER), [], [], []
    with tempfile.TemporaryDirectory() as place:
        folder = options.output or Path(place)
        files = [EXAMPLES / f"{name}.py" for name in names]
        tritonize("suite", *files, "--no-port", "-j", len(files), "-o", folder)
        for run in whole_runs(folder, notes.append):
            name, records = run[0].case.problem, {record.contender: record for record in run}
            _, compiled, ours = three = [records.get(x) for x in (EAGER, COMPILED, TRITON)]
            if not all(x and x.trusted and x.device_us for x in three):
                notes.append(f"{name}: not every contender was timed. {ours and ours.gap}")
                continue
            theirs = liger(name, Path(place), notes)
            speedups.append(compiled.device_us.median / ours.device_us.median)
            heavier += [name] * (ours.peak_bytes > compiled.peak_bytes + SLACK)
            cells = [name, *(f"{x.device_us.median:,.1f}" for x in three), theirs[0]]
            cells += [f"{speedups[-1]:.2f}x", theirs[1], *(mebibytes(x.peak_bytes) for x in three)]
            print(f"| {' | '.join([*cells, theirs[2]])} |", flush=True)
            notes.append(ours.machine.device)
    if importlib.util.find_spec("liger_kernel"):
        notes.append(f"Liger-Kernel {importlib.metadata.version('liger-kernel')}")
    mean = statistics.geometric_mean(speedups) if speedups else 0.0
    met = mean >= BAR and not heavier and len(speedups) == len(names)
    print(f"\nGeometric mean of {len(speedups)} against torch.compile: {mean:.2f}x.")
    print(f"More memory than torch.compile, by over 1 MiB: {', '.join(heavier) or 'none'}.")
    print(f"The bar, {BAR}x with no more memory, is {'met' if met else 'NOT met'}.")
    print("", *dict.fromkeys(notes), sep="\n")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
