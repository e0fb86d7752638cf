"""Time `tritonize optimize` on KernelBench's problems, from command to file. Needs a GPU.

python benchmarks/optimize_seconds.py CHECKOUT -o DIR [--sample | --only 1:19,21 ...]

Problems run one at a time, each with empty compiler caches. Each line shows the second at which
each step began. The same command goes on where the last one stopped.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelbench import SAMPLE, numbers, problem_files

from tritonize.cache import write_whole

MOST_SECONDS = 20
WARM_UP = Path(__file__).resolve().parent.parent / "examples" / "add_one.py"


@dataclass(frozen=True)
class Run:
    seconds: float
    fault: str
    """Empty if the file was checked, tuned and timed on a GPU."""
    steps: list[tuple[float, str]]

    def __str__(self) -> str:
        steps = ", ".join(f"{at:.1f} {step}" for at, step in self.steps)
        return f"{self.seconds:6.1f}  {steps}" + f"; FAILED, {self.fault}" * bool(self.fault)


def optimize(problem: Path, own_cache: str) -> Run:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        caches = {name: f"{folder}/{name}" for name in ("TRITON", "TORCHINDUCTOR")}
        env = {f"{name}_CACHE_DIR": at for name, at in (caches | {"TRITONIZE": own_cache}).items()}
        arguments = ["optimize", str(problem), "-o", f"{folder}/file.py", "--json"]
        start = time.monotonic()
        with subprocess.Popen(
            [sys.executable, "-m", "tritonize", *arguments],
            stdout=printed,
            stderr=subprocess.PIPE,
            env=os.environ | env,
            text=True,
        ) as process:
            assert process.stderr is not None
            lines = [(time.monotonic() - start, line.rstrip(".\n")) for line in process.stderr]
        seconds = time.monotonic() - start
        printed.seek(0)
        text = printed.read().decode()
    if process.returncode:
        return Run(seconds, f"status {process.returncode}: {' '.join(text.split())[:300]}", lines)
    return Run(seconds, "" if json.loads(text)["timed"] else "not timed on a GPU", lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("checkout", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--sample", action="store_true", help="The fixed sample of 15.")
    parser.add_argument(
        "--only", type=numbers, action="append", default=[], help="As in 1:19,21. May be repeated."
    )
    options = parser.parse_args()
    files = problem_files(options.checkout)
    chosen = set().union(*options.only, SAMPLE if options.sample else ())
    if missing := sorted(chosen - files.keys()):
        sys.exit("There is no problem {}:{}.".format(*missing[0]))
    chosen = chosen or {(level, n) for level, n in files if level <= 2 and n % 2}

    runs, is_warm = [], False
    with tempfile.TemporaryDirectory() as own_cache:
        for level, n in sorted(chosen):
            stored = options.output / f"{level}-{n}.json"
            if stored.exists():
                run = Run(**json.loads(stored.read_text()))
            else:
                if not is_warm:  # What a machine does once: read PyTorch, measure its ceilings.
                    print(f"{'warm-up':<8}{optimize(WARM_UP, own_cache)}", flush=True)
                    is_warm = True
                run = optimize(files[level, n], own_cache)
                if not run.fault:
                    write_whole(stored, json.dumps(asdict(run)))
            print(f"{f'{level}:{n}':<8}{run}", flush=True)
            runs.append(run)
    median = statistics.median(math.inf if run.fault else run.seconds for run in runs)
    failed = sum(bool(run.fault) for run in runs)
    print(f"\nMedian of {len(runs)}: {median:.1f} s, against a bar of {MOST_SECONDS}.")
    print(f"Failed, and counted as endless: {failed}.")
    return int(median > MOST_SECONDS or failed > 0)


if __name__ == "__main__":
    sys.exit(main())
