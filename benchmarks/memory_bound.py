"""Run `tritonize optimize` on the examples, and print each result beside its bar. Needs a GPU.

python benchmarks/memory_bound.py [--nearby] [--keep FOLDER] [NAME...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tritonize.records.timing import COMPILED, EAGER, TRITON, Timing

EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Row:
    example: str
    size: str
    """The `--input`."""
    share: float | None = None
    """The bar, as a share of copy bandwidth."""
    wall: float | None = None
    """The bar for wall time a call, as a multiple of eager's."""
    speedup: float = 1 / 1.02
    """The bar against torch.compile."""
    memory: int | None = None


ROWS = [
    Row("add_one", "f32[67108864]", 0.95),
    Row("add_one", "f32[32000]", wall=1.25),
    Row("softmax", "bf16[16384,8192]", 0.90),
    Row("softmax", "bf16[8192,50257]", 0.80),
    Row("softmax", "bf16[4096,131072]", 0.85),
    Row("laplacian", "f32[4,4096,4096]", 0.90),
    Row("transpose", "f32[8192,8192]", 0.92),
    Row("transpose", "bf16[8192,8192]", 0.88),
    Row("layer_norm", "bf16[32768,4096]", 0.92),
    Row("monte_carlo_pi", "100000000", speedup=4, memory=10**6),
]
NEARBY = [
    Row("add_one", "f32[60000001]", 0.95),
    Row("softmax", "bf16[16001,8200]", 0.90),
    Row("softmax", "bf16[8000,52001]", 0.80),
    Row("softmax", "bf16[4000,128256]", 0.85),
    Row("softmax", "bf16[4096,131071]", 0.85),
    Row("laplacian", "f32[4,4099,4001]", 0.90),
    Row("transpose", "f32[8191,8193]", 0.92),
    Row("transpose", "bf16[8000,8200]", 0.88),
    Row("transpose", "bf16[8191,8193]", 0.88),
    Row("layer_norm", "bf16[30000,4104]", 0.92),
    Row("layer_norm", "bf16[32768,4095]", 0.92),
    Row("layer_norm", "bf16[96,2000003]"),
    Row("monte_carlo_pi", "99999989", speedup=4, memory=10**6),
]


def optimize(row: Row, folder: Path) -> tuple[Timing, float]:
    """The timing, and the seconds from command to file."""
    source = (EXAMPLES / f"{row.example}.py").read_text()
    if row.example == "layer_norm":  # its width is also the constructor's argument
        source = source.replace("return [4096]", f"return [{row.size.rpartition(',')[2]}")
    (folder / f"{row.example}.py").write_text(source)
    command = ["tritonize", "optimize", f"{row.example}.py", "--input", row.size, "--json"]
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr).decode()}")
    return Timing.model_validate(json.loads(done.stdout)["timing"]), time.monotonic() - start


def cells(row: Row, timing: Timing) -> Iterator[str]:
    eager, compiled, ours = map(timing.contender, (EAGER, COMPILED, TRITON))
    yield from (row.example, f"`{row.size}`")
    yield from (f"{contender.device_us.median:,.1f}" for contender in (eager, compiled, ours))
    speedup = compiled.device_us.median / ours.device_us.median
    yield f"{speedup:.2f}x"
    met = speedup >= row.speedup
    if row.share:
        yield from (f"{ours.share_of_copy:.1%} of copy", f"{row.share:.0%}")
        met &= ours.share_of_copy >= row.share
    elif row.wall:
        ratio = ours.wall_us.median / eager.wall_us.median
        yield from (f"{ours.wall_us.median:.1f} us a call, {ratio:.2f}x eager", f"{row.wall}x")
        met &= ratio <= row.wall
    elif row.memory:
        yield from (f"{ours.peak_bytes / 1000:.0f} KB", f"{row.speedup}x, 1 MB")
        met &= ours.peak_bytes < row.memory
    else:
        yield from (f"{ours.share_of_copy:.1%} of copy", "torch.compile")
    yield "yes" if met else "**no**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these examples")
    parser.add_argument("--nearby", action="store_true", help="awkward sizes near the usual ones")
    parser.add_argument("--keep", type=Path, help="put each example's first file in this folder")
    options = parser.parse_args()
    titles = "Example|Input|Eager|torch.compile|Triton|Against compile|Result|Bar|Met|Seconds"
    print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 10}|")
    machines, kept = set(), set()
    for row in NEARBY if options.nearby else ROWS:
        if options.names and row.example not in options.names:
            continue
        with tempfile.TemporaryDirectory() as folder:
            timing, seconds = optimize(row, Path(folder))
            name = f"{row.example}_triton.py"
            if options.keep and name not in kept:
                (options.keep / name).write_text(Path(folder, name).read_text())
                kept.add(name)
        print(f"| {' | '.join(cells(row, timing))} | {seconds:.0f} |", flush=True)
        machines.add(
            f"{timing.gpu}, driver {timing.driver_version}, torch {timing.torch_version}, "
            f"Triton {timing.triton_version}, copy {round(timing.copy_gb_per_s, -1):,.0f} GB/s"
        )
    print("", *sorted(machines), sep="\n")


if __name__ == "__main__":
    main()
