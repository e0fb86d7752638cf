"""Time `tritonize.ops` beside the vendor's libraries, and print each row with its bar. Needs a GPU.

python benchmarks/library_ops.py [fft] [spmv] [grouped]
"""

import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import triton

from tritonize import ops
from tritonize.measure.timer import device_times, dirty_bytes, wall_times

missed: list[str] = []


def race(
    title: str, peer: Callable, ours: Callable, bar: float | None, written: float = 0
) -> float:
    """`written` is the share of a large call's bytes that it writes."""
    calls = {"peer": peer, "ours": ours}
    if title.endswith("wall time"):
        samples = wall_times(calls, 0.2)
    else:
        samples = device_times(
            calls, 0.4, dirty_bytes(int((1 - written) * 1e9), int(written * 1e9))
        )
    theirs, own = (statistics.median(samples[name]) for name in calls)
    met = "" if bar is None else "yes" if theirs / own >= bar else "**no**"
    missed.extend([title] * (met == "**no**"))
    cells = [title, f"{theirs:,.1f}", f"{own:,.1f}", f"{theirs / own:.2f}x", f"{bar}x" * bool(bar)]
    print(f"| {' | '.join(cells)} | {met} |", flush=True)
    return theirs / own


def error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual - exact).norm() / exact.norm())


def fft() -> None:
    points = torch.randn(1 << 25, dtype=torch.complex64, device="cuda")
    bars = dict.fromkeys([256, 512, 1024, 2048, 4096], 0.95) | {16384: 0.8, 1 << 20: 0.6}
    for n, bar in (bars | {1000: None}).items():
        x = points[: len(points) // n * n].view(-1, n)
        race(f"FFT, n = {n:,}", lambda x=x: torch.fft.fft(x), lambda x=x: ops.fft(x), bar, 0.5)
    x, spectrum = torch.randn(8192, 2048, device="cuda"), torch.fft.rfft(points[:4096].real)

    def chain() -> torch.Tensor:
        return torch.fft.irfft(torch.fft.rfft(x, 4096) * spectrum)[:, :2048]

    assert error(ops.fft_conv(x, spectrum), chain()) < 1e-5
    race("`fft_conv`, 8192x2048", chain, lambda: ops.fft_conv(x, spectrum), 2.5, 0.5)
    small = points[: 128 * 1024].view(128, 1024)
    race("FFT, 128x1024, wall time", lambda: torch.fft.fft(small), lambda: ops.fft(small), None)

    worst = {True: 0.0, False: 0.0}
    for n in (8, 256, 1024, 4096, 16384, 1 << 20, 3, 6, 1000, 1009, 5000):
        x = points[: max(1 << 16, n) // n * n].view(-1, n)
        exact = torch.fft.fft(x.cdouble())
        ratio = error(ops.fft(x), exact) / error(torch.fft.fft(x), exact)
        assert math.isfinite(ratio)
        worst[n & (n - 1) == 0] = max(worst[n & (n - 1) == 0], ratio)
    print(f"Error over cuFFT's: {worst[True]:.2f} for powers of two, {worst[False]:.2f} otherwise.")
    missed.extend(["FFT error"] * (worst[True] > 2 or worst[False] > 5))


def csr(lengths: torch.Tensor, banded: bool = False) -> torch.Tensor:
    """A square matrix with int32 indices, and columns in order."""
    size, row = len(lengths), torch.repeat_interleave(lengths)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    if banded:
        first = (row - lengths[row] // 2).clamp(0, size - int(lengths.max()))
        columns = first + torch.arange(len(row), device="cuda") - starts[row]
    else:
        columns = (row * size + torch.randint_like(row, size)).sort().values % size
    values = torch.randn(len(row), device="cuda")
    return torch.sparse_csr_tensor(starts.int(), columns.int(), values, (size, size))


def matrices() -> Iterator[tuple[str, torch.Tensor]]:
    even = torch.full((1 << 21,), 27, device="cuda")
    yield "banded", csr(even, banded=True)
    yield "scattered", csr(even)
    pareto = 4.2 * torch.rand(1 << 21, device="cuda") ** -0.8
    yield "power law", csr(pareto.clamp(max=1 << 19).long())
    yield "16384x16384 at 95% zeros", (torch.randn(16384, 16384, device="cuda") - 1.645).relu()


def spmv() -> None:
    planned = []
    for name, matrix in matrices():
        if matrix.layout == torch.strided:
            found = matrix.to_sparse_csr()
            indices = found.crow_indices().int(), found.col_indices().int()
            matrix = torch.sparse_csr_tensor(*indices, found.values(), found.shape)
        x = torch.randn(matrix.shape[1], device="cuda")

        def peer(matrix: torch.Tensor = matrix, x: torch.Tensor = x) -> torch.Tensor:
            return torch.mv(matrix, x)

        race(f"SpMV, {name}", peer, lambda m=matrix, x=x: ops.spmv(m, x), 0.95)
        ops.spmv_plan(matrix)
        torch.cuda.synchronize()
        began, plan = time.perf_counter(), ops.spmv_plan(matrix)
        torch.cuda.synchronize()
        cost = f"{plan.format}; made in {1000 * (time.perf_counter() - began):.0f} ms"
        assert all(error(y, peer()) < 1e-5 for y in (plan(x), ops.spmv(matrix, x)))
        planned.append(race(f"with a plan ({cost})", peer, lambda p=plan, x=x: p(x), None))
    mean = statistics.geometric_mean(planned)
    met = "yes" if mean >= 1.2 else "**no**"
    print(f"| With a plan, geometric mean | | | {mean:.2f}x | 1.2x | {met} |")
    missed.extend(["SpMV with a plan"] * (mean < 1.2))
    matrix, x = csr(torch.full((4096,), 205, device="cuda")), torch.randn(4096, device="cuda")
    race(
        "SpMV, 4096x4096, wall time", lambda: torch.mv(matrix, x), lambda: ops.spmv(matrix, x), None
    )


def grouped() -> None:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    for count, n, bar in [(8, 1024, 1.2), (64, 1024, 1.2), (16, 2048, 0.95), (8, 1001, None)]:
        a, b = ([randn(n, n) for _ in range(count)] for _ in range(2))
        loop, ours = (
            lambda a=a, b=b: list(map(torch.mm, a, b)),
            lambda a=a, b=b: ops.grouped_mm(a, b),
        )
        assert error(ours()[-1].float(), loop()[-1].float()) < 1e-2
        race(f"{count} matmuls of {n}^3", loop, ours, bar, 1 / 3)
        if (count, n) == (8, 1024):
            race("the same, wall time", loop, ours, None)
    offs = torch.randint(1, 978, (64,), device="cuda").cumsum(0).int()
    a, b = randn(int(offs[-1]), 4096), randn(64, 4096, 2048)
    peer, ours = lambda: torch._grouped_mm(a, b, offs), lambda: ops.grouped_mm(a, b, offs)
    assert error(ours().float(), peer().float()) < 1e-2
    race(f"64 uneven experts, {len(a):,} tokens, 4096x2048", peer, ours, 0.95, 0.1)


def main() -> int:
    warnings.filterwarnings("ignore", "Sparse")
    print("| Case | Vendor | Ours | Ratio | Bar | Met |\n" + "|---" * 6 + "|")
    for part in (fft, spmv, grouped):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            part()
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
