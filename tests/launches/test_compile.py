import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
from launches import compiling

from tritonize.errors import InputError
from tritonize.launches.binary import inspected
from tritonize.launches.record import record_launches
from tritonize.port.driver import port
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import target_named


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def test_targets_go_by_architecture_or_product():
    assert target_named("H100") is target_named("sm90") is target_named("sm_90")
    assert target_named("RTX 4090").shared_per_block == 101_376
    with pytest.raises(InputError, match=r"sm_90 \(h100"):
        target_named("voodoo2")


def test_launches_are_recorded_and_not_run():
    x = torch.zeros(100)

    def call():
        grid = lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)  # noqa: E731
        assert compiling.increment[grid](x, x, n=5000, num_warps=2) is None

    (launch,) = record_launches(call)
    assert (launch.name, launch.grid, launch.options) == ("increment", (5, 1, 1), {"num_warps": 2})
    assert launch.arguments == {"x_ptr": x, "out_ptr": x, "n": 5000, "BLOCK": 1024}
    assert not x.any()


def test_every_autotuned_configuration_is_recorded():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    tuned = triton.autotune(configs, key=["n"])(compiling.increment)
    x = torch.empty(100, device="meta")
    launches = record_launches(lambda: tuned[(2,)](x, x, 100))
    assert [launch.arguments["BLOCK"] for launch in launches] == [64, 128]


def test_precompile_fills_the_cache_that_launches_read(child):
    hits = child(compiling.cache_hits_on_an_absent_gpu)
    assert hits and all(hits)


@pytest.mark.gpu
def test_precompile_on_the_gpu(child):
    hits = child(compiling.cache_hits_after_precompile, "cuda")
    assert hits and all(hits)


def test_compiling_for_nvidia(child):
    broken, aligned, misaligned, too_tall, transpose = child(compiling.compile_several, "a100")
    assert not broken.fits and "power of 2" in broken.error
    assert aligned.fits and 0 < aligned.registers < 64 and aligned.spill_bytes == 0
    assert "LDG.E.128" in inspected(aligned.cubin, "nvdisasm", "-c")
    assert ".target sm_80" in aligned.ptx
    assert "ld.global.v4" not in misaligned.ptx
    assert not too_tall.fits and "grid axis 1" in too_tall.misfits[0]
    assert transpose.shared_bytes > 0


def test_arguments_reach_triton_as_they_were_passed(child):
    grid, debug = child(compiling.compile_with_tritons_names)
    assert grid.fits and "multiple values for argument 'debug'" in debug.error


def test_compiling_for_amd(child):
    aligned = child(compiling.compile_several, "mi300x")[1]
    assert aligned.fits and aligned.registers > 0 and "gfx942" in aligned.ptx


def test_porting_without_a_worker_keeps_targets_apart(child):
    spec = ProblemSpec.parse(Path(__file__).parents[1] / "port/files/troubles.py:needs_hopper")
    targets = [target_named(name) for name in ("a100", "h100", "mi300x")]
    porting = child(functools.partial(port, spec, targets, isolate=False))
    assert [result.fits for result in porting.targets] == [False, True, True]
