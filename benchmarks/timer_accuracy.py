"""Can `bench` be believed? Ties, a planted slowdown, and PyTorch's profiler. Needs a GPU.

python benchmarks/timer_accuracy.py
"""

import statistics
import sys

import torch
import triton
import triton.language as tl

import tritonize

RUNS = 20
BLOCK = 2048


@triton.jit
def add_one(x_ptr, out_ptr, blocks, BLOCK: tl.constexpr):
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i) + 1)


def adding(work: float):
    """With more than 1, the first blocks are done twice."""

    def call(x):
        out, blocks = torch.empty_like(x), len(x) // BLOCK
        add_one[(round(blocks * work),)](x, out, blocks, BLOCK, num_warps=8)
        return out

    return call


def bench(reference, candidates, *inputs):
    return tritonize.bench(
        reference, candidates, inputs, check=False, compile=False, isolate=False, seconds=1.5
    )


def outcomes(first, second, x):
    for _ in range(RUNS):
        result = bench(lambda x: x + 1, {"first": first, "second": second}, x)
        (match,) = (m for m in result.matches if (m.contender, m.rival) == ("first", "second"))
        yield match, result["first"].device_us.median


def profiled(function, inputs, calls=30):
    """Microseconds a call in the profiler's kernels, for calls one after another."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            function(*inputs)
        torch.cuda.synchronize()
    events = [e.device_time for e in profile.events() if e.device_type.name == "CUDA"]
    each = len(events) // calls
    return statistics.median(sum(events[k : k + each]) for k in range(0, each * calls, each))


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def main() -> int:
    large, small = (randn(n * BLOCK, dtype=torch.float32) for n in (36_000, 16))
    rows = [
        ("A kernel against itself", adding(1), large, "tie"),
        ("A tiny kernel against itself", adding(1), small, "tie"),
        ("A kernel against 3% more work", adding(1.03), large, "faster"),
    ]
    met = True
    print("| Pair | Device us | Should be | Was | Speed-up |\n" + "|---" * 5 + "|")
    for title, other, x, expected in rows:
        matches, times = zip(*outcomes(adding(1), other, x), strict=True)
        right, ratios = sum(m.outcome == expected for m in matches), [m.speedup for m in matches]
        span = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"| {title} | {times[0]:.1f} | {expected} | {right} of {RUNS} | {span} |")
        met &= right >= RUNS - 1

    cases = {
        "x + 1": (lambda x: x + 1, randn(5 << 23, dtype=torch.float32)),
        "sum": (lambda x: x.sum(1), randn(16384, 10240)),
        "zeros": (torch.zeros_like, randn(16384, 10240)),
        "softmax": (lambda x: x.softmax(1), randn(16384, 4096)),
        "three kernels": (lambda x: (x * x + 1).sqrt(), randn(8192, 8192)),
        "matmul": (torch.mm, randn(4096, 4096), randn(4096, 4096)),
    }
    # The profiler goes last: it slows every later launch.
    ours = {name: bench(f, [], *xs)["eager"].device_us.median for name, (f, *xs) in cases.items()}
    print("\n| Call | bench | Profiler | Difference |\n" + "|---" * 4 + "|")
    for name, (function, *inputs) in cases.items():
        theirs = profiled(function, inputs)
        print(f"| {name} | {ours[name]:.1f} | {theirs:.1f} | {ours[name] / theirs - 1:+.1%} |")
        met &= abs(ours[name] / theirs - 1) <= 0.03
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
