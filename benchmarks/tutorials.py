"""Time the softmax and the grouped GEMM of Triton's tutorials beside ours. Needs a GPU.

python benchmarks/tutorials.py CHECKOUT      # holds python/tutorials/
"""

import argparse
import ast
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tritonize import ops
from tritonize.measure.timer import device_times

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def without_its_run(tutorial: Path, folder: Path) -> Path:
    """A copy with only imports, definitions and settings, and none of its own benchmarks."""
    source = tutorial.read_text()
    kept = [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)
        or (isinstance(node, ast.Assign) and not ast.unparse(node).startswith(("tri_", "ref_")))
    ]
    copy = folder / f"tutorial_{tutorial.stem.rpartition('-')[2]}.py"
    copy.write_text("\n\n".join(map(ast.unparse, kept)))
    return copy


def grouped(launch: Callable, count: int, n: int) -> str:
    """The tutorial's kernel is timed alone, with its tables already on the device."""
    a, b, c = ([*torch.randn(count, n, n, dtype=torch.float16, device="cuda")] for _ in range(3))
    pointers = [torch.tensor([x.data_ptr() for x in each], device="cuda") for each in (a, b, c)]
    sizes = torch.full((3 * count,), n, dtype=torch.int32, device="cuda")
    calls = {
        "theirs": partial(launch, *pointers, sizes, sizes, count),
        "ours": partial(ops.grouped_mm, a, b),
    }
    theirs, ours = map(statistics.median, device_times(calls, 0.4).values())
    torch.testing.assert_close(calls["ours"]()[-1], c[-1], rtol=1e-2, atol=0.1)
    return (
        f"| {count} matmuls of {n}^3, fp16 | {theirs:,.1f} | {ours:,.1f} | {theirs / ours:.2f}x |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    tutorials = parser.parse_args().checkout / "python" / "tutorials"
    files = [tutorials / "02-fused-softmax.py", tutorials / "08-grouped-gemm.py"]
    if missing := [file for file in files if not file.is_file()]:
        parser.error(f"there is no {missing[0]}")
    with tempfile.TemporaryDirectory() as folder:
        softmax, gemm = (without_its_run(file, Path(folder)) for file in files)
        contenders = EXAMPLES / "softmax.py", EXAMPLES / "softmax_triton.py", softmax
        bench = subprocess.run(
            [sys.executable, "-m", "tritonize", "bench", *contenders, "--no-check"]
        )
        launch = runpy.run_path(str(gemm))["triton_perf_fn"]
        print("\n| Case | Tutorial | Ours | Ratio |\n" + "|---" * 4 + "|")
        for count, n in [(8, 1024), (64, 1024), (16, 2048)]:
            print(grouped(launch, count, n), flush=True)
    return bench.returncode


if __name__ == "__main__":
    sys.exit(main())
