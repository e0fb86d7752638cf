"""Set the doctor's estimates beside measurements. Needs a GPU, nvcc, and ncu with its counters.

python benchmarks/estimates.py
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tritonize.measure.timer import device_times, dirty_bytes

HERE = Path(__file__).resolve().parent
PLANTED = HERE.parent / "tests" / "doctor" / "kernel_files" / "planted.py"
FLOATS = 2**26 + 1
"""An odd count, so that a thread moves 4 bytes at a time."""


def diagnosis(*arguments: object) -> dict:
    command = [sys.executable, "-m", "tritonize", "doctor", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def from_source() -> None:
    found = diagnosis(f"{PLANTED}:narrow", "--input", f"f32[{FLOATS}]", "--no-counters")
    copy, x = runpy.run_path(str(PLANTED))["narrow"], torch.randn(FLOATS, device="cuda")
    samples = device_times({"copy": lambda: copy(x)}, 0.25, dirty_bytes(x.nbytes, x.nbytes))
    estimate, time = found["kernels"][0]["time_us"], statistics.median(samples["copy"])
    print(f"A copy of {FLOATS:,} floats is estimated at {estimate:.0f} us, and takes {time:.0f}.")


def from_counters() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "transposes")
        subprocess.run(["nvcc", "-arch=native", "-o", program, HERE / "transposes.cu"], check=True)
        found = diagnosis("--with", "ncu", "--", program)
    times = {kernel["name"]: kernel["time_us"] for kernel in found["kernels"]}
    (mended,) = (time for name, time in times.items() if "mended" in name)
    print("\n| Fault | Time | Estimated saving | Measured saving |\n" + "|---" * 4 + "|")
    for finding in (x for x in found["findings"] if x["saving_us"]):
        time, saving = times[finding["subject"]], finding["saving_us"]
        print(f"| `{finding['rule']}` | {time:.0f} us | {saving:.0f} us | {time - mended:.0f} us |")


if __name__ == "__main__":
    from_source()
    from_counters()
    print(f"\n{torch.cuda.get_device_name()}")
