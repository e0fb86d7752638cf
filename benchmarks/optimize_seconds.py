"""Time `tritonize optimize` on KernelBench's problems, from command to file. Needs a GPU.

python benchmarks/optimize_seconds.py CHECKOUT -o DIR [--sample | --only 1:19,21 ...]

Problems run one at a time, each with empty compiler caches. Each line shows the second at which
each step began. The same command goes on where the last one stopped; to time a problem again,
delete its DIR/LEVEL-N.json.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelbench import add_choices, chosen_by, offered

from tritonize.cache import write_whole

MOST_SECONDS = 20
PATIENCE_SECONDS = 120
WARM_UP = Path(__file__).resolve().parent.parent / "examples" / "add_one.py"


@dataclass(frozen=True)
class Run:
    seconds: float
    fault: str
    """Empty if the file was checked, tuned and timed on a GPU."""
    steps: list[tuple[float, str]]
    gpu: str = ""

    def __str__(self) -> str:
        steps = ", ".join(f"{at:.1f} {step}" for at, step in self.steps)
        return f"{self.seconds:6.1f}  {steps}" + f"; FAILED, {self.fault}" * bool(self.fault)


def optimize(problem: Path, own_cache: Path) -> Run:
    shutil.rmtree(own_cache / "port", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        caches = {"TRITON": f"{folder}/triton", "TORCHINDUCTOR": f"{folder}/inductor"}
        caches["TRITONIZE"] = str(own_cache)
        arguments = ["optimize", str(problem), "-o", f"{folder}/file.py", "--json"]
        limit, start = ["timeout", "--foreground", str(PATIENCE_SECONDS)], time.monotonic()
        with subprocess.Popen(
            [*limit, sys.executable, "-m", "tritonize", *arguments],
            stdout=printed,
            stderr=subprocess.PIPE,
            env=os.environ | {f"{name}_CACHE_DIR": at for name, at in caches.items()},
            text=True,
        ) as process:
            assert process.stderr is not None
            lines = [(time.monotonic() - start, line.rstrip(".\n")) for line in process.stderr]
        seconds = time.monotonic() - start
        printed.seek(0)
        text = printed.read().decode()
    if process.returncode:
        return Run(seconds, f"status {process.returncode}: {' '.join(text.split())[:300]}", lines)
    if not (timing := json.loads(text)["timing"]):
        return Run(seconds, "not timed on a GPU", lines)
    return Run(seconds, "", lines, timing["gpu"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("checkout", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    add_choices(parser)
    options = parser.parse_args()
    chosen = chosen_by(options)
    files = offered(options.checkout, chosen)

    runs, is_warm, own_cache = [], False, options.output.absolute() / "cache"
    for level, n in sorted(chosen or files):
        stored = options.output / f"{level}-{n}.json"
        if not stored.exists():
            # What a machine does once: read PyTorch from its disk, and measure its ceilings.
            if not is_warm and (first := optimize(WARM_UP, own_cache)).fault:
                sys.exit(f"{WARM_UP.name}: {first}")
            is_warm = True
            write_whole(stored, json.dumps(asdict(optimize(files[level, n], own_cache))))
        runs.append(Run(**json.loads(stored.read_text())))
        print(f"{f'{level}:{n}':<6}{runs[-1]}", flush=True)
    median = statistics.median(math.inf if run.fault else run.seconds for run in runs)
    failed = sum(bool(run.fault) for run in runs)
    gpus = " and ".join(sorted({run.gpu for run in runs} - {""}))
    print(f"\nMedian of {len(runs)} on {gpus}: {median:.1f} s, against a bar of {MOST_SECONDS}.")
    print(f"Failed, and counted as endless: {failed}.")
    return int(median > MOST_SECONDS or failed > 0)


if __name__ == "__main__":
    sys.exit(main())
