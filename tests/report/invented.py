"""Made-up records. None of these figures was measured."""

from tritonize.records.measurement import BASELINES, Case, Flag, Machine, Measurement
from tritonize.records.roofline import Ceilings, Costs, MemoryLevel, Roofline, ThreadScaling
from tritonize.records.timing import Estimate

GPU = Machine(
    device="Imaginary GPU",
    kind="cuda",
    driver="1.0",
    versions={"python": "3.11.9", "torch": "2.13.0", "triton": "3.6.0"},
)
CPU = Machine(device="Imaginary CPU", kind="cpu", threads=8, versions={"torch": "2.13.0"})
NO_GPU = Machine(device="", kind="none")
CACHED = Flag(kind="cached", detail="it returns an earlier result")

GPU_CEILINGS = Ceilings(
    memory=[
        MemoryLevel(name="L2", bytes=50_000_000, gb_per_s=5500),
        MemoryLevel(name="memory", bytes=None, gb_per_s=3000),
    ],
    flops_per_s={"fp32": 5e13, "fp64": 2.5e13, "matmul bf16": 7e14},
    launch_us=2,
)
CPU_CEILINGS = Ceilings(
    memory=[
        MemoryLevel(name=name, bytes=size, gb_per_s=rate)
        for name, size, rate in [
            ("L1", 48_000, 900),
            ("L2", 2_000_000, 400),
            ("L3", 32_000_000, 130),
            ("memory", None, 40),
        ]
    ],
    flops_per_s={"fp32": 6e11},
    launch_us=1,
    scaling=[
        ThreadScaling(threads=n, gb_per_s=min(40, 12 * n), flops_per_s=9e10 * n**0.9)
        for n in (1, 2, 4, 8)
    ],
)


def around(median, spread=0.005):
    return Estimate(median=median, low=median * (1 - spread), high=median * (1 + spread), count=50)


def roofline(moved, flops, ceilings=GPU_CEILINGS, unit="fp32"):
    times = {
        "memory": moved / ceilings.copy_gb_per_s / 1e3,
        "compute": flops / ceilings.flops_per_s[unit] * 1e6,
        "launch": ceilings.launch_us,
    }
    return Roofline(
        costs=Costs(bytes_read=moved // 2, bytes_written=moved // 2, flops={unit: flops}),
        ceilings=ceilings,
        level="memory",
        bound=max(times, key=times.get),
        **{f"{name}_us": time for name, time in times.items()},
    )


def record(contender="triton", time=100.0, problem="softmax", size=1024, spread=0.005, **fields):
    """Timed and right, unless `time` is None or `fields` say otherwise."""
    usual = {
        "run": "first",
        "run_size": 3,
        "date": "2030-01-01T00:00:00+00:00",
        "case": Case(problem=problem, inputs=[f"f32[{size}]"], elements=size),
        "machine": GPU,
        "contender": contender,
        "checked": "baseline" if contender in BASELINES else "correct",
    }
    if time is None:
        usual["gap"] = "it ran out of memory"
    else:
        usual |= {"device_us": around(time, spread), "wall_us": around(time, spread)}
    return Measurement(**usual | fields)


def run(eager=200.0, compiled=150.0, triton=100.0, candidate=None, **shared):
    """Three contenders side by side. `candidate` holds the fields of the last alone."""
    return [
        record("eager", eager, **shared),
        record("torch.compile", compiled, **shared),
        record("triton", triton, **shared | (candidate or {})),
    ]
