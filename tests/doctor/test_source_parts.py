"""Layouts, and how counters are merged with what the source shows."""

import random
from pathlib import Path

import numpy as np
import pytest

from tritonize.doctor.kernels.record import Kernel, Site
from tritonize.doctor.source import counters, runner
from tritonize.doctor.source.chips import chip_of
from tritonize.doctor.source.judging import judge
from tritonize.doctor.source.lowered import Operation, operations_in
from tritonize.doctor.source.requests import requests_of
from tritonize.doctor.source.study import Flow, Study, Work
from tritonize.problem.spec import ProblemSpec
from tritonize.records.porting import PortedKernel
from tritonize.targets import target_named

CHIP = chip_of(target_named("sm_90"))
N = 2**26
PLANTED = Path(__file__).parent / "kernel_files" / "planted.py"


def blocked(own, lanes, warps, order):
    return (
        f"#ttg.blocked<{{sizePerThread = {own}, threadsPerWarp = {lanes}, "
        f"warpsPerCTA = {warps}, order = {order}}}>"
    )


def load(shape, layout, bits):
    return Operation("load", (1, 1), shape, layout, bits, bulk=False, pipelined=False)


@pytest.mark.parametrize(
    ("layout", "bits", "use"),
    [
        (blocked([1, 4], [2, 16], [4, 1], [1, 0]), 128, 1),
        (blocked([1, 4], [2, 16], [4, 1], [1, 0]), 32, 1 / 4),
        (blocked([1, 1], [32, 1], [2, 2], [0, 1]), 32, 1 / 8),
    ],
)
def test_one_contiguous_tile_is_as_good_as_its_layout(layout, bits, use):
    addresses = 4096 + 4 * np.arange(64 * 64).reshape(64, 64)
    found = requests_of([(addresses, addresses > 0)], 4, load((64, 64), layout, bits))
    assert found.used / found.sector_bytes == use
    assert 1 / found.count == 32 * bits / 8


def test_requests_hold_each_element_once():
    draw = random.Random(0)
    for _ in range(200):
        shape, lanes = (2 ** draw.randrange(8), 2 ** draw.randrange(8)), draw.randrange(6)
        own, order = [2 ** draw.randrange(3) for _ in shape], draw.sample([0, 1], 2)
        layout = blocked(own, [2**lanes, 32 >> lanes], [2, 2], order)
        requests = load(shape, layout, 32).requests(4)
        assert sorted(requests.flat) == list(range(shape[0] * shape[1]))
        assert requests.shape[1] <= 32


def test_an_operation_is_placed_in_the_function_that_holds_it():
    ttgir = f"""
#blocked = {blocked([1, 4], [8, 4], [4, 1], [1, 0])}
    %x = tt.load %p : tensor<32x!tt.ptr<f32>, #ttg.slice<{{dim = 1, parent = #blocked}}>> loc(#loc4)
#loc1 = loc("a.py":7:12)
#loc2 = loc("a.py":30:4)
#loc3 = loc("x"(#loc1))
#loc4 = loc(callsite(#loc3 at #loc2))
"""
    (found,) = operations_in(ttgir, ".loc 1 7 12\n ld.global.b32 { %r1 }, [ %rd1 + 0 ];")
    assert (found.position, found.bits) == ((7, 12), 32)
    assert found.requests(4).tolist() == np.arange(32).reshape(4, 8).tolist()


def strided_study():
    used, moved = 4 * N, 32 * N
    shape = {"itemsize": 4, "tile_size": 1024, "bits": 32, "possible_bits": 32, "stride": 128}
    flags = dict.fromkeys(("pipelined", "descriptor", "gathered"), False)
    traffic = dict.fromkeys(("tile_bytes", "request_bytes", "l2", "dram", "first"), moved)
    traffic |= {"used": used, "request_used": used, "requests": N / 32, "lines": N}
    traffic |= dict.fromkeys(("reread", "evicted", "distance"), 0)
    flow = Flow(Site("k.py:7", "tl.load(x)"), "load", "x", offsets=[], **shape, **flags, **traffic)
    compiled = PortedKernel(
        name="k", fits=True, threads=128, grid=(N // 1024, 1, 1), blocks_per_sm=16, occupancy=1
    )
    return Study(compiled, "k.py:5", {"warps": 16}, 0, moved, work=Work((flow,), (), 0, 1, False))


def test_measured_figures_win_and_keep_the_line():
    measured = Kernel("k", time_us=900, memory_share=0.9, dram_share=0.9, dram_bytes=32 * N)
    measured.sectors, measured.ideal_sectors = N, N / 8
    found = judge([strided_study()], [measured], CHIP, "k.py")
    (finding,) = found.findings
    assert (finding.rule, finding.location) == ("uncoalesced", "k.py:7")
    assert (found.kernels[0].time_us, found.kernels[0].estimated) == (900, False)


def test_a_kernel_that_is_measured_to_be_fast_is_cleared():
    study = strided_study()
    assert judge([study], [None], CHIP, "k.py").findings
    assert not judge([study], [Kernel("k", time_us=95, memory_share=0.9)], CHIP, "k.py").findings


def test_counters_are_of_the_last_launch_of_that_size():
    def launch(time_us, blocks):
        return Kernel("k", time_us=time_us, blocks=blocks, block_threads=128)

    kernels = [launch(1, N // 1024), launch(2, N // 1024), launch(3, 8)]
    assert counters.counters_of(strided_study(), kernels).time_us == 2
    assert counters.counters_of(strided_study(), kernels[2:]) is None


def test_the_runner_launches_only_the_configuration_that_was_judged():
    import torch

    from tritonize.compat.triton_jit import intercepted

    seen = []
    spec = ProblemSpec.parse(f"{PLANTED}:tuned", ["f32[256,128]"])
    with intercepted(lambda kernel, grid, args, kwargs: seen.append(kwargs["ROWS"]), run=True):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        runner.run(spec, {"add_tiles": 1}, {"forward"}, device)
    assert seen == [8, 8]
