"""`doctor KERNEL.py` finds each planted fault at its line, and leaves healthy kernels alone."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from tritonize.doctor.source import driver
from tritonize.doctor.source.chips import chip_of
from tritonize.doctor.source.driver import Doctor
from tritonize.errors import InputError
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import target_named

ROOT = Path(__file__).parents[2]
PLANTED = Path(__file__).parent / "kernel_files" / "planted.py"
ZOO = ROOT / "tests" / "verify" / "zoo"
LONG = "f32[67108864]"
slow = pytest.mark.slow

FAULTS = [
    ("columns", ["f32[8192,8192]"], "uncoalesced"),
    ("strided", [LONG], "uncoalesced"),
    ("transposed", ["f32[8192,8192]"], "uncoalesced"),
    ("gather", ["f32[16777216]", "i32[4194304]:0..16777216"], "uncoalesced"),
    ("narrow", ["bf16[67108865]"], "narrow-loads"),
    ("spilling", ["f32[2048,65536]"], "spills"),
    ("few_programs", [LONG], "small-grid"),
    ("ieee", ["f32[1024,1024]"], "no-tensor-cores"),
    ("broadcast", ["f32[1024,1024]"], "no-tensor-cores"),
    ("thrice", ["f32[4096,131072]"], "cache-misses"),
    ("far_apart", [LONG], "cache-misses"),
    pytest.param("outer", ["f32[2048,2048]"], "no-tensor-cores", marks=slow),
    ("one_warp", [LONG], "low-occupancy"),
    ("tiny_blocks", [LONG], "memory-latency"),
]
HEALTHY = [
    ("far_apart", ["f32[2097152]"]),
    ("narrow", [LONG]),
    ("persistent", [LONG]),
    ("sorted_gather", ["f32[4194304]"]),
    ("columns", ["f32[64,64]"]),
]
# Right, but not fast.
SLOW_IN_THE_ZOO = {
    "cumsum": "small-grid",
    "softmax_online": "small-grid",
    "matmul": "no-tensor-cores",
}


@pytest.fixture(scope="module")
def doctor():
    with Doctor() as doctor:
        yield doctor


@pytest.fixture(scope="module")
def diagnosed(doctor):
    def run(name, inputs=(), file=PLANTED, target="sm_90"):
        spec = ProblemSpec.parse(f"{file}:{name}" if name else file, inputs)
        return doctor.diagnose(spec, target_named(target), counters=False)

    return run


def rules(found):
    return [finding.rule for finding in found.findings]


def comment_at(location):
    line = PLANTED.read_text().splitlines()[int(location.rpartition(":")[2]) - 1]
    return line.partition("#")[2].split()


@pytest.mark.parametrize(("name", "inputs", "rule"), FAULTS)
def test_a_planted_fault_is_found_at_its_line(diagnosed, name, inputs, rule):
    (finding,) = diagnosed(name, inputs).findings
    assert finding.rule == rule
    assert name in comment_at(finding.location)
    assert 0.2 <= finding.saving_share < 1


@pytest.mark.parametrize(("name", "inputs"), HEALTHY)
def test_what_costs_nothing_is_no_finding(diagnosed, name, inputs):
    found = diagnosed(name, inputs)
    assert found.accesses
    assert rules(found) == []


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=file.stem, marks=[slow] * ("monte_carlo" in file.stem))
        for file in sorted((ROOT / "examples").glob("*_triton.py"))
    ],
)
def test_the_examples_are_clean(diagnosed, file):
    found = diagnosed(None, file=file)
    assert found.accesses
    assert rules(found) == []


@slow
@pytest.mark.parametrize("file", sorted(ZOO.glob("*.py")), ids=lambda file: file.stem)
def test_the_zoo(diagnosed, file):
    found = diagnosed(None if "class ModelNew" in file.read_text() else "candidate", file=file)
    assert found.accesses
    assert rules(found) == ([SLOW_IN_THE_ZOO[file.stem]] if file.stem in SLOW_IN_THE_ZOO else [])


@slow
@pytest.mark.parametrize("inputs", ["bf16[4096,131072]", "bf16[8192,50257]"])
def test_a_second_pass_that_the_cache_serves_is_clean(diagnosed, inputs):
    found = diagnosed(None, [inputs], ROOT / "examples" / "softmax_triton.py")
    assert max(access.reread_bytes for access in found.accesses) > 5e8
    assert rules(found) == []


@slow
@pytest.mark.parametrize("target", ["sm_80", "sm_120", "gfx942"])
def test_other_targets(diagnosed, target):
    found = diagnosed("transposed", ["f32[8192,8192]"], target=target)
    assert rules(found) == ["uncoalesced"]
    assert [access.bits for access in found.accesses] == [128, 32]


def test_a_sample_is_scaled_to_the_grid_and_says_so(diagnosed):
    found = diagnosed("strided", [LONG])
    load, store = found.accesses
    assert (load.kind, load.bits, load.sector_use, load.moved_bytes) == ("load", 32, 1 / 8, 2**26)
    assert (store.kind, store.bits, store.sector_use, store.moved_bytes) == ("store", 128, 1, 2**23)
    assert load.offsets == [[128 * (32 * row + col) for col in range(32)] for row in range(16)]
    assert found.kernels[0].estimated
    assert found.kernels[0].traffic_bytes["DRAM"] == 2**26 + 2**23
    assert "Nothing was timed" in found.notes[0]
    assert "of 2,048 programs" in found.notes[1]


def test_a_sector_that_a_thread_fills_in_pieces_moves_once(diagnosed):
    found = diagnosed("narrow", ["f32[67108865]"])
    assert rules(found) == []
    assert found.kernels[0].time_us == pytest.approx(186, rel=0.05)  # As measured on an H100.
    for access in found.accesses:
        assert access.bits == 32
        assert (access.sector_use, access.moved_bytes) == pytest.approx((1, 2**28), rel=0.01)


def test_reads_that_the_cache_serves_are_counted_but_reach_no_dram(diagnosed):
    found, size = diagnosed("thrice", ["f32[65536,2048]"]), 65536 * 2048 * 4
    assert [access.reread_bytes for access in found.accesses] == [0, size, size, 0]
    assert rules(found) == []
    assert found.kernels[0].traffic_bytes["DRAM"] == 2 * size


def test_interleaved_loads_read_no_byte_twice(diagnosed):
    found = diagnosed("interleaved", [LONG])
    assert [access.reread_bytes for access in found.accesses] == [0, 0, 0]
    assert rules(found) == []
    assert found.kernels[0].traffic_bytes["DRAM"] == 6 * 2**26


@slow
def test_a_broadcast_that_the_compiler_makes_a_dot_is_on_tensor_cores(diagnosed):
    makes_a_dot = Version(version("triton")) < Version("3.8")  # Its PTX has no mma from then on.
    expected = "re-reads" if makes_a_dot else "no-tensor-cores"
    assert rules(diagnosed("recognised", ["f32[2048,2048]"])) == [expected]


def test_an_autotuner_is_judged_by_its_best_configuration(diagnosed):
    found = diagnosed("tuned", ["f32[8192,8192]"])
    assert rules(found) == []
    assert [access.kind for access in found.accesses] == ["load", "atomic"]
    assert any("ROWS=8, COLS=128" in note for note in found.notes)


def test_what_is_masked_is_not_in_the_picture(diagnosed):
    load, _ = diagnosed("narrow", ["f32[40]"]).accesses
    assert load.offsets[1] == [*range(128, 160, 4), *[None] * 24]
    assert load.offsets[2:] == [[None] * 32] * 14


def test_descriptors(diagnosed):
    found = diagnosed("candidate", file=ZOO / "matmul_descriptors.py")
    assert [(access.bits, access.sector_use) for access in found.accesses] == [(None, 1)] * 3
    assert found.kernels[0].flops == pytest.approx(2 * 512 * 1024 * 768, rel=0.02)


def test_several_launches(diagnosed):
    found = diagnosed("several", [LONG])
    assert [kernel.launches for kernel in found.kernels] == [1, 2]
    assert rules(found) == ["uncoalesced"]


def test_indices_from_an_earlier_kernel_are_not_guessed(diagnosed):
    found = diagnosed("computed_gather", ["f32[4194304]"])
    assert rules(found) == []
    assert any("an earlier kernel computes" in note for note in found.notes)


def test_indices_that_are_too_large_to_build_are_not_guessed(diagnosed):
    found = diagnosed("gather", ["f32[1073741824]", "i32[4194304]:0..1073741824"])
    assert rules(found) == []
    assert any("were not judged" in note for note in found.notes)


def test_what_cannot_be_interpreted_gets_the_compilers_half(diagnosed):
    found = diagnosed("assembly", [LONG])
    assert (rules(found), found.accesses) == (["small-grid"], [])
    assert any("inline assembly" in note for note in found.notes)


def test_libdevice_imported_by_name_and_a_while_loop(diagnosed):
    found = diagnosed("by_name", ["f32[8192,4096]"])
    assert [access.moved_bytes for access in found.accesses] == [2**27, 2**27]


@slow
def test_bad_input(diagnosed):
    with pytest.raises(InputError, match="cannot run on gfx942: needs 2,048 threads"):
        diagnosed("spilling", ["f32[8,2048]"], target="gfx942")
    with pytest.raises(InputError, match="launches no Triton kernel"):
        diagnosed("reference", file=ZOO / "transpose.py")


def test_the_caller_imports_no_torch():
    code = "import sys, tritonize.doctor.source.driver; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


NCU = """#!/bin/sh
while [ $# -gt 0 ]; do
    case $1 in --log-file) log=$2;; --export) report=$2;; esac
    shift
done
if [ -e "$0.denied" ]; then
    echo "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission" > "$log"
    exit 1
fi
if [ -n "$report" ]; then : > "$report"; else cp "$0.csv" "$log"; fi
"""
COUNTERS = """"ID","Kernel Name","Block Size","Grid Size","gpu__time_duration.sum"
"","","","","ns"
"0","scale","(128, 1, 1)","(2048, 1, 1)","47000"
"""


@slow
def test_counters_from_a_stand_in_for_ncu(tmp_path, monkeypatch):
    (tmp_path / "ncu").write_text(NCU)
    (tmp_path / "ncu").chmod(0o755)
    (tmp_path / "ncu.csv").write_text(COUNTERS)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(driver, "gpu_is_likely", lambda: True)
    monkeypatch.setattr(Doctor, "_chip_at_hand", lambda self: chip_of(target_named("sm_90")))
    spec = ProblemSpec.parse(f"{PLANTED}:strided", [LONG])
    with Doctor() as doctor:
        measured = doctor.diagnose(spec)
        (tmp_path / "ncu.denied").touch()
        denied = doctor.diagnose(spec)
    assert (measured.kernels[0].time_us, measured.kernels[0].estimated) == (
        pytest.approx(47),
        False,
    )
    assert rules(measured) == rules(denied) == ["uncoalesced"]
    assert denied.kernels[0].estimated
    assert any("No counters" in note and "ERR_NVGPUCTRPERM" in note for note in denied.notes)


@pytest.mark.gpu
def test_counters_are_merged_on_a_gpu(doctor):
    found = doctor.diagnose(ProblemSpec.parse(f"{PLANTED}:transposed", ["f32[8192,8192]"]))
    assert rules(found)[0] == "uncoalesced"
    assert "transposed" in comment_at(found.findings[0].location)
    if denied := [note for note in found.notes if note.startswith("No counters were read")]:
        pytest.skip(denied[0])
    assert not found.kernels[0].estimated
