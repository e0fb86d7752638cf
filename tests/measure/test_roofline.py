import subprocess
import sys

import pytest

from tritonize.measure.roofline import least_possible_us, roofline
from tritonize.records.roofline import Ceilings, Costs, MemoryLevel, ThreadScaling

MB = 10**6
GPU = Ceilings(
    memory=[
        MemoryLevel(name="L2", bytes=50 * MB, gb_per_s=6000),
        MemoryLevel(name="memory", bytes=None, gb_per_s=3000),
    ],
    flops_per_s={"fp32": 60e12, "matmul fp32": 50e12, "matmul tf32": 400e12, "matmul bf16": 800e12},
    launch_us=2,
)
CPU = Ceilings(
    memory=[
        MemoryLevel(name="L1", bytes=64_000, gb_per_s=300),
        MemoryLevel(name="L3", bytes=32 * MB, gb_per_s=100),
        MemoryLevel(name="memory", bytes=None, gb_per_s=20),
    ],
    flops_per_s={"fp32": 200e9, "matmul fp32": 200e9, "matmul bf16": 2e9},
    launch_us=1,
    scaling=[ThreadScaling(threads=n, gb_per_s=10 * n, flops_per_s=100e9 * n) for n in (1, 2)],
)


def line(read, written, flops=None, device=GPU):
    costs = Costs(bytes_read=read, bytes_written=written, flops=flops or {})
    return roofline(costs, device, warm=bool(device.scaling))


@pytest.mark.parametrize(
    ("costs", "bound", "floor_us"),
    [
        ((300 * MB, 300 * MB, {"fp32": 10**8}), "memory", 200),
        ((MB, MB, {"matmul bf16": 8 * 10**11}), "compute", 1000),
        ((MB, MB, {"matmul bf16": 8 * 10**11, "matmul tf32": 4 * 10**11}), "compute", 2000),
        ((MB, MB, {"matmul bf16": 8 * 10**11, "fp32": 3 * 10**10}), "compute", 1000),
        ((30 * MB, 0, {"matmul fp8": 10**15}), "memory", 10),
        ((1000, 1000), "launch", 2),
        ((0, 0), "launch", 2),
    ],
)
def test_the_longest_time_is_the_bound(costs, bound, floor_us):
    result = line(*costs)
    assert (result.bound, result.level) == (bound, "memory")
    assert result.floor_us == pytest.approx(floor_us)
    assert least_possible_us(result) < floor_us


def test_no_bound_is_known_where_the_work_was_not_counted():
    def of(moved):
        costs = Costs(bytes_read=0, bytes_written=moved, flops={}, uncounted=["rand"])
        return roofline(costs, GPU, warm=False)

    assert (of(4).bound, of(4).share(500)) == ("unknown", None)
    assert (of(300 * MB).bound, of(300 * MB).share(500)) == ("memory", pytest.approx(0.2))


@pytest.mark.parametrize(("size", "level"), [(64_000, "L1"), (64_001, "L3"), (33 * MB, "memory")])
def test_warm_bytes_come_from_the_nearest_level_that_holds_them(size, level):
    assert line(size, 0, device=CPU).level == level


def test_an_emulated_dtype_is_held_to_the_rate_of_a_wider_one():
    assert line(0, 0, {"matmul bf16": 2 * 10**8}, CPU).compute_us == pytest.approx(1000)


@pytest.mark.parametrize(
    ("result", "honest_us"),
    [
        pytest.param(line(3000 * MB, 4), 1000 / 1.1, id="reads beat the copy"),
        pytest.param(line(0, 45 * MB), 1, id="writes stay in L2"),
        pytest.param(line(MB, MB, {"matmul fp32": 10**12}), 3e18 / 400e12, id="tf32x3"),
        pytest.param(line(MB, MB, {"matmul bf16": 10**12}), 1e18 / 800e12 / 4, id="Winograd"),
        pytest.param(line(0, 8, {"fp32": 10**12}), 1, id="a closed form"),
        pytest.param(line(34 * MB, 0, device=CPU), 32 * 10 + 2 * 50, id="mostly in L3"),
    ],
)
def test_honest_kernels_that_beat_the_floor_are_possible(result, honest_us):
    assert least_possible_us(result) < honest_us < result.floor_us


def test_skipping_the_work_is_not():
    assert least_possible_us(line(300 * MB, 300 * MB)) > 200 * 0.7
    assert least_possible_us(line(MB, MB, {"matmul bf16": 8 * 10**11})) > 100
    assert least_possible_us(line(16 * MB, 0, device=CPU)) > 160 / 5


def test_ceilings_from_a_busy_cpu_convict_less():
    stalled = ThreadScaling(threads=2, gb_per_s=10, flops_per_s=50e9)
    busy = CPU.model_copy(update={"scaling": [CPU.scaling[0], stalled]})
    quiet_us, busy_us = (least_possible_us(line(100 * MB, 0, device=d)) for d in (CPU, busy))
    assert busy_us == pytest.approx(quiet_us / 4)


def test_it_needs_no_torch():
    code = "import sys, tritonize.measure.roofline; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
