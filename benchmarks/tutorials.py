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
import triton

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


def grouped(theirs: dict[str, Callable], count: int, n: int) -> str:
    """The tutorial's kernels are timed alone, with their tables already on the device.

    Its kernel with TMA takes the second factors transposed, and that is not timed either.
    """
    a, b, c, d = ([*torch.randn(count, n, n, dtype=torch.float16, device="cuda")] for _ in range(4))
    turned = [x.T.contiguous() for x in b]
    sizes = torch.full((3 * count,), n, dtype=torch.int32, device="cuda")

    def tables(*lists: list[torch.Tensor]) -> list[object]:
        pointers = (torch.tensor([x.data_ptr() for x in each], device="cuda") for each in lists)
        return [*pointers, sizes, sizes, count]

    calls = {
        "plain": partial(theirs["triton_perf_fn"], *tables(a, b, c)),
        "tma": partial(theirs["triton_tma_perf_fn"], *tables(a, turned, d), torch.float16),
        "ours": partial(ops.grouped_mm, a, b),
    }
    for call in calls.values():
        call()
    plain, tma, ours = map(statistics.median, device_times(calls, 0.4).values())
    for results in (c, d):
        torch.testing.assert_close(calls["ours"]()[-1], results[-1], rtol=1e-2, atol=0.1)
    times = f"{plain:,.1f} | {tma:,.1f} | {ours:,.1f}"
    return f"| {count} matmuls of {n}^3, fp16 | {times} | {min(plain, tma) / ours:.2f}x |"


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
        theirs = runpy.run_path(str(gemm))
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        print("\n| Case | Tutorial | With TMA | Ours | Against the better |\n" + "|---" * 5 + "|")
        for count, n in [(8, 1024), (64, 1024), (16, 2048)]:
            print(grouped(theirs, count, n), flush=True)
    return bench.returncode


if __name__ == "__main__":
    sys.exit(main())
