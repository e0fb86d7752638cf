"""Time forward with backward beside eager, torch.compile and Liger-Kernel. Needs a GPU.

python benchmarks/training.py [--keep FOLDER] [NAME...]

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
from typing import Any

from tritonize.records.benchmark import Benchmark
from tritonize.records.timing import COMPILED, EAGER, TRITON, Timing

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


def tritonize(command: str, name: str, *options: str, folder: Path) -> dict[str, Any] | None:
    """The command's JSON. One example's failure does not cost the others their rows."""
    line = ["tritonize", command, str(EXAMPLES / f"{name}.py"), *options, "--backward", "--json"]
    done = subprocess.run([sys.executable, "-m", *line], cwd=folder, capture_output=True, text=True)
    found = json.loads(done.stdout) if done.returncode < 2 and done.stdout.strip() else None
    if found is None or found.get("failures"):
        print(f"{' '.join(line)} failed:\n{done.stdout}{done.stderr}", file=sys.stderr)
        return None
    return found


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
    found = tritonize("bench", name, str(file), "--no-check", "--timeout", "300", folder=folder)
    if found is None:
        return absent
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
    parser.add_argument("--keep", type=Path, help="put the generated files in this folder")
    options = parser.parse_args()
    if unknown := set(options.names) - LIGER.keys():
        parser.error(f"no such example: {', '.join(sorted(unknown))}")
    print(f"| {TITLES.replace('|', ' | ')} |\n{'|---' * 11}|")
    names, speedups, heavier, notes = options.names or list(LIGER), [], [], []
    for name in names:
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            found = tritonize("optimize", name, folder=folder)
            if found is None:
                continue
            if not found["timed"]:
                sys.exit(found["reason"])
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                file = f"{name}_triton.py"
                (options.keep / file).write_text((folder / file).read_text())
            theirs = liger(name, folder, notes)
        timing = Timing.model_validate(found["timing"])
        _, compiled, ours = three = [timing.contender(x) for x in (EAGER, COMPILED, TRITON)]
        if not all(x and x.device_us for x in three):
            notes.append(f"{name}: not every contender was timed. {timing.reason}")
            continue
        speedups.append(compiled.device_us.median / ours.device_us.median)
        heavier += [name] * (ours.peak_bytes > compiled.peak_bytes + SLACK)
        cells = [name, *(f"{x.device_us.median:,.1f}" for x in three), theirs[0]]
        cells += [f"{speedups[-1]:.2f}x", theirs[1], *(mebibytes(x.peak_bytes) for x in three)]
        print(f"| {' | '.join([*cells, theirs[2]])} |", flush=True)
        notes.append(
            f"{timing.gpu}, driver {timing.driver_version}, torch {timing.torch_version}, "
            f"Triton {timing.triton_version}"
        )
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
