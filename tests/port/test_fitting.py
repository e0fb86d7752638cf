"""What fits, why not, and what would."""

from pathlib import Path

import pytest

from tritonize.launches import instructions
from tritonize.launches.binary import Binary, misfits_of
from tritonize.report.porting import porting_report
from tritonize.targets import target_named

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*_triton.py"))


def kinds(kernel):
    return [misfit.kind for misfit in kernel.misfits]


def text_of(porting, **options):
    lines = [str(line) for line in porting_report(porting, **options)]
    assert all(len(line) <= 80 or " " not in line.strip() for line in lines)
    return " ".join(" ".join(lines).split())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_fits_every_target(ported, example):
    porting = ported(example, "all")
    assert porting.fits, text_of(porting)
    assert len(porting.targets) == 8 and all(result.kernels for result in porting.targets)


def test_too_much_shared_memory_and_the_nearest_that_fits(ported):
    porting = ported("matmul.py:deep", "h100,rtx4090")
    (hopper,), (ada,) = (result.kernels for result in porting.targets)
    assert hopper.fits and not hopper.flags and hopper.limiters == ["shared"]
    assert (hopper.matrix_instructions, hopper.copy_instructions) == (["wgmma"], ["cp.async"])
    assert not porting.fits and kinds(ada) == ["shared memory"] and ada.occupancy == 0
    assert ada.nearest.changes == {"num_stages": 4} and ada.nearest.shared_bytes <= 101_376
    text = text_of(porting)
    assert "does not fit sm_89. It fits sm_90." in text and "Compiled only" in text
    assert "sm_89: nearest that fits: num_stages=4" in text


def test_an_autotuned_kernel_needs_one_configuration_that_fits(ported):
    porting = ported("matmul.py:tuned", "rtx4090")
    large, small = porting.targets[0].kernels
    assert porting.fits and large.skipped and not large.fits and small.fits and not large.nearest
    assert "sm_89 1/2" in text_of(porting) and "skips BM=64" in text_of(porting)
    assert "sm_89 skip" in text_of(porting, every_config=True)


def test_missing_the_tensor_cores_is_flagged(ported):
    ada, hopper = (r.kernels[0] for r in ported("matmul.py:small", "rtx4090,h100").targets)
    assert not ada.flags and [flag.kind for flag in hopper.flags] == ["older tensor cores"]
    (exact,) = ported("matmul.py:small", "h100", ["f32[64,64]"] * 2).targets[0].kernels
    assert exact.fits and "IEEE" in exact.flags[0].detail and not exact.matrix_instructions


@pytest.fixture(scope="module")
def troubles(ported):
    """For each kernel, its results on an A100, an H100 and an MI300X."""
    porting = ported("troubles.py:launch_all", "a100,h100,mi300x")
    names = ("tall", "wide", "fp8", "elected", "tanh", "described", "fatal")
    rows = zip(*(result.kernels for result in porting.targets), strict=True)
    return dict(zip(names, rows, strict=True))


def test_a_grid_that_is_too_tall_gets_larger_blocks(troubles):
    kernel = troubles["tall"][0]
    assert kinds(kernel) == ["grid size"]
    assert (kernel.nearest.changes, kernel.nearest.grid) == ({"BLOCK": 256}, (1, 32_768, 1))


def test_a_wave_is_twice_as_wide_as_a_warp(troubles):
    _, hopper, amd = troubles["wide"]
    assert hopper.fits and kinds(amd) == ["threads"] and amd.nearest.changes == {"num_warps": 16}


def test_what_a_target_lacks_is_named(troubles):
    lacking = ["unsupported instruction"]
    assert kinds(troubles["fp8"][0]) == ["unsupported type"] and troubles["fp8"][1].fits
    assert [kinds(kernel) for kernel in troubles["elected"]] == [lacking, [], lacking]
    assert [kinds(kernel) for kernel in troubles["tanh"]] == [[], [], lacking]
    assert [kinds(kernel) for kernel in troubles["described"]] == [[], ["allocator"], []]


def test_inline_ptx_is_flagged_where_it_works(troubles):
    assert "(elect.sync) ties it to sm_90 and later" in troubles["elected"][1].flags[0].detail
    assert "(tanh.approx.f32) ties it to NVIDIA" in troubles["tanh"][0].flags[0].detail


def test_a_compiler_that_aborts_is_one_kernels_result_on_one_target(troubles):
    assert [kinds(kernel) for kernel in troubles["fatal"]] == [["compiler crash"], [], []]


def test_limits_that_take_a_huge_kernel_to_pass():
    needs = {"registers": 32, "spill_bytes": 0, "shared_bytes": 0, "threads": 256}
    wide = Binary(**needs, parameter_bytes=4104)
    found = misfits_of(wide, (1 << 24, 1, 1), target_named("mi300x"))
    assert [misfit.kind for misfit in found] == ["parameter bytes", "grid size"]
    assert not misfits_of(wide, (1 << 24, 1, 1), target_named("b200"))
    deep = Binary(**needs, parameter_bytes=8, tensor_memory_columns=1024)
    assert misfits_of(deep, (1, 1, 1), target_named("b200"))[0].kind == "tensor memory"
    clustered = Binary(**needs, parameter_bytes=8, blocks_per_program=16)
    assert not misfits_of(clustered, (1, 1, 1), target_named("h100"))
    assert misfits_of(clustered, (1, 1, 1), target_named("rtx5090"))[0].kind == "cluster size"


@pytest.mark.parametrize(
    ("line", "bits"),
    [
        ("@%p1 ld.global.L1::evict_last.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];", 128),
        ("ld.global.nc.b16 %rs1, [%rd1];", 16),
        ("cp.async.ca.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x8, %r2;", 64),
        ("buffer_load_dwordx2 v[0:1], v2, s[0:3], 0 offen", 64),
        ("global_load_ushort v1, v[2:3], off", 16),
        ("ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r5];", None),
    ],
)
def test_load_widths(line, bits):
    assert instructions.widest_load(f"\t{line}\n") == bits
