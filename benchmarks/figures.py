"""Measure every published GPU figure again.

python benchmarks/figures.py -o DIR --kernelbench CHECKOUT --triton CHECKOUT [PART...]

A part's tables go to DIR/PART.txt, under the name of the page that publishes them. The same
command goes on where the last one stopped: it skips the parts that passed on this very code.
"""

import argparse
import hashlib
import importlib.util
import re
import shlex
import shutil
import string
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tritonize.cores import core_count

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Part:
    page: str
    commands: list[str]
    """Python's arguments. `{out}` is a folder for this code's records; other names are options."""
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()

    def lacks(self, places: dict[str, object]) -> list[str]:
        fields = (field for line in self.commands for field in string.Formatter().parse(line))
        options = {name for _, name, _, _ in fields if name}
        return [
            *(f"--{name}" for name in sorted(options - places.keys())),
            *(name for name in self.modules if not importlib.util.find_spec(name)),
            *(name for name in ("nvidia-smi", *self.programs) if not shutil.which(name)),
        ]


KERNELBENCH = "benchmarks/kernelbench.py {kernelbench} -o {out}/"
ZOO = "tests/verify/zoo"
PARTS = {
    "suite": Part(
        "results.md",
        ["-m tritonize suite -o {out}/suite", "benchmarks/chart.py {out}/suite -o {out}/chart.svg"],
    ),
    "memory": Part("results.md", ["benchmarks/memory_bound.py --keep {out}"]),
    "awkward": Part("results.md", ["benchmarks/memory_bound.py --nearby"]),
    "library": Part("results.md", ["benchmarks/library_ops.py"]),
    "attention": Part("results.md", ["benchmarks/attention.py"]),
    "tutorials": Part("results.md", ["benchmarks/tutorials.py {triton}"]),
    "training": Part(
        "results.md", ["benchmarks/training.py -o {out}/training"], modules=("liger_kernel",)
    ),
    "example": Part(
        "training.md",
        [
            "-m tritonize optimize examples/residual_norm.py --backward "
            "-o {out}/residual_norm_triton.py"
        ],
    ),
    "models": Part(
        "results.md",
        ["benchmarks/models.py --jobs {cores} --json {out}/models.json"],
        modules=("transformers", "torchvision"),
    ),
    "kernelbench": Part(
        "results.md",
        [KERNELBENCH + f"all {x}" for x in ("-j 4", "--sample --summary", "--their-test 20 -j 10")],
    ),
    "tf32": Part("results.md", [KERNELBENCH + "tf32 --sample --tf32 -j 12"]),
    "seconds": Part(
        "results.md", ["benchmarks/optimize_seconds.py {kernelbench} -o {out}/seconds --sample"]
    ),
    "timer": Part("measuring.md", ["benchmarks/timer_accuracy.py"]),
    "cheats": Part("measuring.md", ["-m pytest -q tests/measure/test_bench.py -k each_cheat"]),
    "zoo": Part("checking.md", ["-m pytest -q -n 8 --durations 0 tests/verify/test_zoo.py"]),
    "checks": Part(
        "checking.md",
        [
            f"-m tritonize check {ZOO}/layer_norm.py:Model {ZOO}/layer_norm.py:ModelNew",
            f"-m tritonize check {ZOO}/softmax_online.py:reference "
            f"{ZOO}/softmax_online.py:candidate",
            "-m pytest -q -rs tests/verify/test_checker.py -k sanitizer_sees",
        ],
    ),
    "occupancy": Part("porting.md", ["-m pytest -q -s tests/port/test_on_gpu.py"]),
    "bundles": Part("bundles.md", ["benchmarks/bundle_start.py"]),
    "studies": Part("case-studies.md", ["benchmarks/case_studies.py"]),
    "estimates": Part(
        "doctor-kernels.md and doctor-source.md",
        ["benchmarks/estimates.py"],
        programs=("nvcc", "ncu"),
    ),
    "llm": Part(
        "llm.md",
        [
            "-m tritonize optimize examples/softmax.py -o {out}/replied.py --generator llm "
            "--llm-command examples/prepared_replies/reply.sh"
        ],
    ),
}


def code_digest() -> str:
    """So that a figure of other code is never taken for one of this."""
    digest = hashlib.sha256()
    for folder in ("src", "benchmarks", "examples"):
        for file in sorted((ROOT / folder).rglob("*.py")):
            if not file.name.endswith("_triton.py"):  # Those are results.
                digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def has_passed(log: Path, code: str) -> bool:
    return log.exists() and log.read_text(errors="replace").endswith(f"Passed on code {code}.\n")


def measure(part: Part, log: Path, places: dict[str, object], code: str) -> bool:
    """False if a command failed, a bar was missed or a test was skipped."""
    passed = True
    with log.open("w", buffering=1) as file:
        print(f"For docs/{part.page}.", file=file)
        for line in part.commands:
            words = [word.format_map(places) for word in line.split()]
            print(f"\n$ python {shlex.join(words)}", file=file)
            start = time.monotonic()
            ran = subprocess.run([sys.executable, "-u", *words], cwd=ROOT, stdout=file, stderr=file)
            print(f"Status {ran.returncode} after {time.monotonic() - start:.0f} s.", file=file)
            passed &= not ran.returncode
        passed &= not re.search(r"\d+ skipped.* in [\d.]+s", log.read_text(errors="replace"))
        print(f"\n{'Passed' if passed else 'Failed'} on code {code}.", file=file)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--kernelbench", type=Path, help="A checkout of KernelBench.")
    parser.add_argument("--triton", type=Path, help="A checkout of Triton, for its tutorials.")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(PARTS)}")
    code, folder = code_digest(), options.output.resolve()
    (folder / code).mkdir(parents=True, exist_ok=True)
    checkouts = {"kernelbench": options.kernelbench, "triton": options.triton}
    places: dict[str, object] = {name: path.resolve() for name, path in checkouts.items() if path}
    places |= {"out": folder / code, "cores": core_count()}
    complete = True
    for name in options.parts or PARTS:
        part, log, start = PARTS[name], folder / f"{name}.txt", time.monotonic()
        print(f"{name:<13}", end="", flush=True)
        if has_passed(log, code):
            print("passed before")
        elif missing := part.lacks(places):
            print(f"not measured: it needs {', '.join(missing)}")
        else:
            outcome = "passed" if measure(part, log, places, code) else "FAILED or missed a bar"
            print(f"{outcome} in {time.monotonic() - start:.0f} s: {log}")
        complete &= has_passed(log, code)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
