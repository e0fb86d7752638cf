"""The kernels of `tritonize.ops` fit every target.

All of that takes over two minutes to compile, so the costly kernels go only to the targets with
least shared memory, unless TRITONIZE_EVERY_TARGET=1.
"""

import os

import pytest

from tritonize.report.porting import porting_report

TIGHTEST = "sm_86,gfx942"
ATTENTION = ["attention_forward", "attention_prepare", "attention_backward"]


@pytest.mark.parametrize(
    ("name", "targets", "kernels", "on_nvidia"),
    [
        ("fft_on_chip", TIGHTEST, ["fft_rows"], {"N": 16384}),
        ("fft_conv", "gfx942", ["fft_rows"], {"N": 2048}),
        ("fft_in_passes", "gfx942", ["fft_pass"] * 2, {"RADIX": 1024}),
        ("spmv", TIGHTEST, ["spmv_shares", "spmv_mend"], {}),
        ("sliced", "all", ["spmv_slices"], {}),
        ("grouped_large", "all", ["grouped_tiles"], {"ROWS": 128, "COLS": 256}),
        ("grouped_small", TIGHTEST, ["grouped_tiles"], {"ROWS": 64, "COLS": 128}),
        ("grouped_unaligned", TIGHTEST, ["grouped_tiles"], {"DEPTH": 32}),
        ("attention", TIGHTEST, ATTENTION, {"DIM": 128}),
        ("widest_attention", "gfx942", ATTENTION, {"DIM": 256}),
        ("paged", TIGHTEST, ["paged_parts", "paged_merge"], {"WIDE": 256}),
    ],
)
@pytest.mark.slow
def test_the_most_demanding_launches_fit(ported, name, targets, kernels, on_nvidia):
    targets = "all" if os.environ.get("TRITONIZE_EVERY_TARGET") == "1" else targets
    porting = ported(f"shipped.py:{name}", targets)
    assert porting.fits, "\n".join(map(str, porting_report(porting)))
    for result in porting.targets:
        assert [kernel.name for kernel in result.kernels] == kernels
        if result.target.startswith("sm_"):  # It reached the plan that it is named for.
            assert on_nvidia.items() <= result.kernels[0].config.items()


@pytest.mark.slow
def test_hoppers_attention_fits_and_uses_its_tensor_cores(ported):
    (result,) = ported("shipped.py:unlisted_attention", "sm_90").targets
    assert result.fits
    gluon = [kernel for kernel in result.kernels if kernel.name != "attention_prepare"]
    assert [kernel.name for kernel in gluon] == ["hopper_forward", "hopper_backward"] * 2
    assert all("wgmma" in kernel.matrix_instructions for kernel in gluon)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "matrix"), [("sm_90", "wgmma"), ("sm_100", "tcgen05")])
def test_portable_attention_uses_each_generations_own_instructions(ported, target, matrix):
    (result,) = ported("shipped.py:portable_attention", target).targets
    products = [kernel for kernel in result.kernels if kernel.name != "attention_prepare"]
    assert result.fits and len(products) == 4
    for kernel in products:
        assert kernel.matrix_instructions == [matrix] and "tma" in kernel.copy_instructions
