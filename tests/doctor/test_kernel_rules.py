from dataclasses import replace

import pytest

from tritonize.doctor.kernels.examine import examine_kernels
from tritonize.doctor.kernels.metrics import NCU_ARGUMENTS
from tritonize.doctor.kernels.names import demangled, identity, origin
from tritonize.doctor.kernels.record import Kernel, Site
from tritonize.doctor.kernels.rules import RULES
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.ncu_metrics import fill, is_known

HEALTHY = Kernel(
    "scale(float *)",
    arch="sm_90",
    time_us=1000,
    cycles=2e6,
    blocks=10_000,
    block_threads=256,
    sms=100,
    waves=12,
    registers=32,
    occupancy=0.9,
    occupancy_limit=1,
    compute_share=0.1,
    memory_share=0.88,
    dram_share=0.88,
    issue_share=0.1,
    sectors=8e7,
    ideal_sectors=8e7,
    shared_wavefronts=0,
    ideal_shared_wavefronts=0,
    local_instructions=0,
    instructions=1e8,
    active_threads=32,
    stalls={"global memory": 0.9},
    l2_hit_rate=0.0,
    l2_capacity_bytes=5e7,
    l2_bytes=2.56e9,
    dram_bytes=2.56e9,
)
SLOW = {"memory_share": 0.2, "dram_share": 0.2}
CAST = {"time_us": 38, "sectors": 5.2e6, "ideal_sectors": 3.1e6, "l2_bytes": 1e8}
FAULTS = {
    "uncoalesced": {"ideal_sectors": 1e7},
    "bank-conflicts": {
        "shared_wavefronts": 1.7e8,
        "ideal_shared_wavefronts": 1e7,
        "dram_share": 0.3,
    },
    "spills": {"local_instructions": 4e7, "spill_instructions": 4e7, "sectors": 1e7},
    "small-grid": {**SLOW, "blocks": 10, "waves": 0.01, "occupancy": 0.1},
    "low-occupancy": {**SLOW, "occupancy": 0.12, "occupancy_limit": 0.125},
    "divergence": {"active_threads": 4, "compute_share": 0.9, **SLOW},
    "cache-misses": {"footprint_bytes": 2e8},
    "no-tensor-cores": {"name": "matmul(float *)", "compute_share": 0.8, "tensor_share": 0, **SLOW},
    "memory-latency": SLOW,
}


def examined(*files):
    return examine_kernels([Profile("made", f"{n}", [*kernels]) for n, kernels in enumerate(files)])


def found(*files):
    return [finding.rule for finding in examined(*files).findings]


def faulty(rule, **more):
    return replace(HEALTHY, **{**FAULTS[rule], **more})


@pytest.mark.parametrize("rule", [rule.id for rule in RULES])
def test_each_fault_gets_its_own_rule_and_no_symptom(rule):
    (finding,) = examined([faulty(rule)]).findings
    assert finding.rule == rule
    assert 100 < finding.saving_us < 1000
    assert finding.saving_share == pytest.approx(finding.saving_us / 1000)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"occupancy": 0.12, "occupancy_limit": 0.125},
        {"blocks": 50, "waves": 0.1},
        {"spill_store_bytes": 8, "local_instructions": 1e4},
        {"sectors": 2.4e8},  # L1 absorbs the stride, and DRAM is at its roof.
        # A cast to bfloat16, whose threads each read two neighbouring 16 bytes.
        {**CAST, "dram_share": 0.83, "dram_bytes": 1.1e8},
        {**CAST, "dram_share": 0.78, "dram_bytes": 9e7},
        {"time_us": 9, "memory_share": 0.55, "dram_share": 0.55},  # At its roof once it runs.
        {"unmasked_threads": 20, "compute_share": 0.9, **SLOW},
        {**FAULTS["small-grid"], "time_us": 4},
        {**FAULTS["small-grid"], "name": "ncclDevKernel_AllReduce(int)"},
        {**FAULTS["low-occupancy"], "name": "attention", "compute_share": 0.5, "tensor_share": 0.5},
        {**FAULTS["no-tensor-cores"], "name": "nbody(float4 *)"},
        {**FAULTS["no-tensor-cores"], "name": "triton_poi_fused_addmm_relu_0"},
    ],
)
def test_what_costs_no_time_is_no_fault(changes):
    diagnosis = examined([replace(HEALTHY, **changes)])
    assert (diagnosis.findings, diagnosis.not_measured) == ([], [])


def test_a_stride_that_wastes_dram_is_a_fault_even_at_its_roof():
    assert found([replace(HEALTHY, **CAST, dram_bytes=1.66e8)]) == ["uncoalesced"]


@pytest.mark.parametrize(
    ("metrics", "rule"),
    [
        ({"memory_l2_theoretical_sectors_global": 8e7}, "uncoalesced"),
        ({"memory_l1_wavefronts_shared": 8e7}, "bank-conflicts"),
    ],
)
def test_the_excess_stands_in_for_the_ideal(metrics, rule):
    fill(kernel := Kernel("k"), metrics | {f"derived__{name}_excessive": 7e7 for name in metrics})
    assert found([kernel]) == [rule]


@pytest.mark.parametrize(("name", "rules"), [("gather", ["cache-misses"]), ("gemm_tma", [])])
def test_what_l1_was_asked_for_stands_in_for_the_traffic_of_l2(name, rules):
    kernel = replace(HEALTHY, name=name, l2_bytes=None, load_sectors=2e7, l1_bytes=1e9)
    assert found([kernel]) == rules


def test_a_saving_stops_at_the_roof():
    (finding,) = examined([faulty("divergence", dram_share=0.6)]).findings
    assert finding.saving_us == pytest.approx(997 - 1000 * 0.6 / 0.9)


@pytest.mark.parametrize(
    ("sectors", "use", "rules", "unknown"),
    [
        (4, None, [], False),
        (16, None, [], True),
        (32, None, ["uncoalesced"], False),
        (16, 0.25, ["uncoalesced"], False),
        (1, 0.125, [], False),
    ],
)
def test_sectors_a_request_need_the_width(sectors, use, rules, unknown):
    kernel = Kernel("k", load_sectors=sectors * 1e6, load_requests=1e6, load_sector_use=use)
    diagnosis = examined([kernel])
    assert [finding.rule for finding in diagnosis.findings] == rules
    assert ("uncoalesced" in diagnosis.not_measured[0].rules) == unknown


def test_a_missing_metric_comes_with_its_command():
    (missing,) = examined([replace(HEALTHY, active_threads=None)]).not_measured
    assert missing.rules == ["divergence"]
    assert "smsp__thread_inst_executed_per_inst_executed.ratio" in missing.command


def test_every_metric_that_is_collected_is_read():
    assert [name for name in NCU_ARGUMENTS[-1].split(",") if not is_known(name)] == []


def test_launches_add_up_to_one_finding():
    one = examined([faulty("divergence")]).findings[0]
    diagnosis = examined([faulty("divergence"), HEALTHY, faulty("divergence", launches=2)])
    (finding,), (summary,) = diagnosis.findings, diagnosis.kernels
    assert finding.saving_us == pytest.approx(3 * one.saving_us)
    assert "3 of 4 launches" in finding.evidence
    assert (summary.launches, summary.time_us, summary.traffic_bytes["DRAM"]) == (4, 4000, 2.56e9)


def test_files_lend_each_other_what_they_know():
    site = Site("k.py:7", "acc += x")
    compiled = Kernel("scale", True, "sm_90a", spill_store_bytes=96, sites={"spills": site})
    diagnosis = examined([compiled], [faulty("spills")], [faulty("spills")])
    (finding,), (summary,) = diagnosis.findings, diagnosis.kernels
    assert "96 bytes" in finding.evidence
    assert "40.0M instructions" in finding.evidence
    assert "num_warps" in finding.advice
    assert (finding.location, summary.time_us) == ("k.py:7", 1000)


def test_another_build_lends_nothing_and_hides_nothing():
    other = Kernel("scale", arch="sm_80", spill_store_bytes=96)
    (finding,) = examined([HEALTHY], [other]).findings
    assert (finding.file, finding.saving_us) == ("1", None)
    assert found([HEALTHY], [faulty("divergence", time_us=9000)]) == ["divergence"]


@pytest.mark.parametrize(
    ("symbol", "printed", "unlike"),
    [
        ("_Z4fillPf", "fill(float *)", "fill2(float *)"),
        (
            "_ZN2ns3addIfLi8ELb1EEEvPT_",
            "void ns::add<float, (int)8, true>(T1 *)",
            "add<float, 4, 1>",
        ),
        ("_ZN12_GLOBAL__N_11kI6__halfEEvv", "void <unnamed>::k<__half>()", "void k<float>()"),
        ("_ZL1kIN1a1TILin3EEES1_Evv", "void k<a::T<-3>, a::T<-3>>()", "void k<U<-3>>()"),
        ("_Z3runIZ4mainEUliE_EvT_", "void run<main::[lambda(int) (instance 1)]>(T1)", "main()"),
    ],
)
def test_names_match_across_tools(symbol, printed, unlike):
    assert identity(demangled(symbol)).matches(identity(printed))
    assert not identity(demangled(symbol)).matches(identity(unlike))


@pytest.mark.parametrize(
    ("changes", "whose"),
    [
        ({"name": "softmax_rows"}, "triton"),
        ({"name": "triton_red_fused_sum_0", "triton": False}, "triton"),
        ({"name": "softmax_rows", "static_shared_bytes": 128}, "cuda"),
        ({"name": "softmax_rows(float *)"}, "cuda"),
        ({"name": "ampere_sgemm_128x64_nn"}, "library"),
        ({"name": "void reduce_kernel<512, 1, ReduceOp<float>>(T3)"}, "library"),
    ],
)
def test_whose_kernel_it_is(changes, whose):
    kernel = faulty("uncoalesced", **changes)
    assert origin(kernel) == whose
    (rule,) = (rule for rule in RULES if rule.id == "uncoalesced")
    assert examined([kernel]).findings[0].advice == getattr(rule, whose)
