import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tritonize.cache import cache_folder
from tritonize.measure.ceilings import ceilings, cpu, kernels, store, topology
from tritonize.measure.ceilings.products import precision
from tritonize.records.roofline import Ceilings, MemoryLevel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONIZE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ceilings"


def copy_rate(measured, device="a", refresh=False):
    """What the cache answers, if a new measurement would give `measured`."""
    memory = [MemoryLevel(name="memory", bytes=None, gb_per_s=measured)]
    new = Ceilings(memory=memory, flops_per_s={"fp32": 1e12}, launch_us=2)
    return store.remembered({"device": device}, lambda: new, refresh).copy_gb_per_s


def flags():
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
    return [switch.fp32_precision for switch in [*switches, backends.mkldnn.conv]]


def test_the_cache_folder(monkeypatch, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache_folder("ceilings") == folder
    monkeypatch.delenv("TRITONIZE_CACHE_DIR")
    assert str(cache_folder("ceilings")) == "/xdg/tritonize/ceilings"


def test_each_device_is_measured_once_until_refreshed():
    assert [copy_rate(100), copy_rate(200), copy_rate(300, device="b")] == [100, 100, 300]
    assert [copy_rate(50, refresh=True), copy_rate(200)] == [50, 50]


def test_a_disturbed_measurement_is_outvoted_and_a_stale_one_ages_out(monkeypatch):
    def after(hours, measured):
        now = time.time() + 3600 * hours
        monkeypatch.setattr(time, "time", lambda: now)
        return copy_rate(measured)

    assert [after(0, 40), after(1, 100), after(1, 98)] == [40, 100, 100]
    assert after(24, 999) == 100  # two agree, so it is not measured again for a week
    assert [after(200, 60), after(200, 60), after(1, 60)] == [100, 98, 60]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"\xff\x00",
        lambda text: b"[]",
        lambda text: text.replace(b'"gb_per_s": 100.0', b'"gb_per_s": 0'),
        lambda text: text.replace(b'"bytes": null', b'"bytes": 1'),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    copy_rate(100)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [copy_rate(70), copy_rate(80)] == [70, 70]


def test_an_unwritable_cache_is_no_error(folder):
    folder.parent.write_text("a file, where the folder should be")
    assert [copy_rate(100), copy_rate(200)] == [100, 200]


def test_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rate: copy_rate(rate, refresh=True), range(1, 33)))
    assert len(list(folder.iterdir())) == 1
    assert copy_rate(999) <= 32


def test_private_caches_add_up_and_shared_ones_do_not(tmp_path):
    for number in range(4):  # two cores of two threads each
        core = f"{number // 2}"
        caches = [(1, "Data", "32K", core), (1, "Instruction", "64K", core)]
        for index, cache in enumerate([*caches, (2, "Unified", "1M", "0-3")]):
            place = tmp_path / f"cpu{number}/cache/index{index}"
            place.mkdir(parents=True)
            for name, text in zip(["level", "type", "size", "shared_cpu_list"], cache, strict=True):
                (place / name).write_text(f"{text}\n")
    assert topology.cache_sizes(1, [0, 1, 2, 3], tmp_path) == {"L1": 32 << 10, "L2": 1 << 20}
    assert topology.cache_sizes(4, [0, 1, 2, 3], tmp_path) == {"L1": 64 << 10, "L2": 1 << 20}
    assert topology.cache_sizes(2, [0, 1], tmp_path)["L1"] == 32 << 10
    assert topology.cache_sizes(1, [9], tmp_path) == {}


@pytest.mark.parametrize("setting", ["highest", "high", "medium"])
def test_precision_flags_are_put_back(setting):
    with precision(tf32=False):  # which also undoes this test's own setting
        torch.set_float32_matmul_precision(setting)
        before = flags()
        for tf32 in (True, False):
            with precision(tf32):
                assert torch.backends.cuda.matmul.allow_tf32 == tf32
            assert (flags(), torch.get_float32_matmul_precision()) == (before, setting)


def test_this_cpu(monkeypatch):
    monkeypatch.setattr(cpu, "_BUDGET_SECONDS", 0)
    before = torch.get_num_threads(), flags(), torch.get_rng_state().tolist()
    measured = ceilings(torch.device("cpu"))
    assert (torch.get_num_threads(), flags(), torch.get_rng_state().tolist()) == before
    assert ceilings(torch.device("cpu")) == measured
    assert [measured.scaling[0].threads, measured.scaling[-1].threads] == [1, before[0]]
    assert 0.1 < measured.copy_gb_per_s < 5000
    assert 1e9 < measured.flops_per_s["fp32"] < 1e14
    assert 0.05 < measured.launch_us < 100
    if len(measured.memory) > 1:
        assert measured.memory[0].gb_per_s > measured.copy_gb_per_s


@pytest.fixture
def loops():
    """Triton's interpreter needs mending before it takes a loop with a run-time bound."""
    if DEVICE == "cpu":
        from tritonize.launches.interpreter import mend

        mend()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fma_kernel_does_the_flops_that_it_claims(loops, dtype):
    x = torch.rand(kernels.FMA_BLOCK, dtype=dtype, device=DEVICE)
    call, flops = kernels.fma_probe(x, programs=2, rounds=3)
    expected = x.double()
    for _ in range(flops // (2 * 2 * x.numel())):
        expected = expected * -0.9999 + 0.5
    torch.testing.assert_close(call().double(), expected.sum().expand(2), rtol=1e-4, atol=0)


def test_the_read_kernel_reads_the_bytes_that_it_claims(loops):
    call, size = kernels.read_probe(torch.ones(3 * kernels.READ_BLOCK, device=DEVICE), 4, 5)
    assert 4 * call().sum().item() == size


_DISASSEMBLE = """
import torch
from tritonize.launches.binary import inspected
from tritonize.launches.compile import compile_launches
from tritonize.launches.record import record_launches
from tritonize.measure.ceilings import kernels
from tritonize.targets import target_named

x = torch.empty(1 << 20, device="meta")
probes = [kernels.fma_probe(x, 8, 64), kernels.fma_probe(x.double(), 8, 64)]
probes.append(kernels.read_probe(x, 8, 64))
launches = record_launches(lambda: [call() for call, _ in probes])
compiled = compile_launches(launches, target_named("sm_90"))
print(*(inspected(item.cubin, "nvdisasm", "-c") for item in compiled), sep="\\0")
"""


def test_the_compiler_keeps_the_work():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    text = subprocess.check_output([sys.executable, "-c", _DISASSEMBLE], env=environment, text=True)
    single, double, read = text.split("\0")
    assert min(single.count("FFMA"), double.count("DFMA")) >= 8 * kernels.FMA_STEPS
    assert read.count("LDG") == read.count("LDG.E.128.STRONG.GPU") >= 4  # wide, and past L1


@pytest.mark.gpu
@pytest.mark.alone
def test_this_gpu(capsys):
    before = flags(), torch.cuda.get_rng_state().tolist()
    began = time.perf_counter()
    measured = ceilings(torch.device("cuda"))
    with capsys.disabled():
        print(f"\nceilings in {time.perf_counter() - began:.1f} s: {measured!r}")
    assert (flags(), torch.cuda.get_rng_state().tolist()) == before
    assert ceilings(torch.device("cuda", torch.cuda.current_device())) == measured

    rates, (cache, memory) = measured.flops_per_s, measured.memory
    assert 100 < memory.gb_per_s < cache.gb_per_s < 12 * memory.gb_per_s
    assert 0 < measured.launch_us < 20
    # An SM has 64 or 128 fp32 lanes, at 1 to 3 GHz.
    per_sm = rates["fp32"] / 2 / torch.cuda.get_device_properties().multi_processor_count
    assert 64 * 0.8e9 < per_sm < 128 * 3.2e9
    assert rates["fp32"] / 80 < rates["fp64"] < 0.6 * rates["fp32"]
    assert 0.4 * rates["fp32"] < rates["matmul fp32"] < 1.1 * rates["fp32"]
    assert rates["matmul fp16"] > 2 * rates["matmul fp32"]
    if "matmul tf32" in rates:
        assert rates["matmul fp32"] < rates["matmul tf32"] < rates["matmul bf16"]
