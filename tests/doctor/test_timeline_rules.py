import json
from pathlib import Path

import made_traces as made
import pytest
from made_traces import Program, examined, looped, rules

SHARED = Path(__file__).parents[3] / "shared" / "profiles"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="no recorded profiles")


def slow_loader(program):
    program.load(5000)
    program.copy("HtoD (Pageable -> Device)", 300, 4 << 20)
    program.kernel("gemm", 1000)


def exposed_copies(program):
    program.copy("HtoD (Pinned -> Device)", 600, 16 << 20)
    program.kernel("gemm", 1000)


def hidden_copies(program):
    program.copy("HtoD (Pinned -> Device)", 1000, 16 << 20, stream=8)
    program.kernel("gemm", 1000)


def hidden_loader(program):
    program.kernel("gemm", 6000)
    program.load(5000)


def exposed_collective(program):
    program.kernel("gemm", 1000, after=9)
    program.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", 500, stream=9)


def hidden_collective(program):
    program.kernel("gemm", 1000)
    program.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", 500, stream=9)


def reloading(program):
    program.call("cuModuleLoadData", 3000)
    program.kernel("compiled_again", 500)


def logged_loss(program):
    program.kernel("gemm", 9000)
    program.item()
    program.now += 50


def python_work(program):
    program.kernel("gemm", 500)
    program.now += 5000


CASES = {
    made.healthy: [],
    made.launch_bound: ["launch-bound"],
    made.host_sync: ["host-sync"],
    made.pageable_copy: ["pageable-copy"],
    slow_loader: ["data-loading"],
    exposed_copies: ["data-loading"],
    exposed_collective: ["exposed-communication"],
    reloading: ["module-loading"],
    hidden_copies: [],
    hidden_loader: [],
    hidden_collective: [],
    logged_loss: [],
    python_work: [],
}


@pytest.mark.parametrize("saved", [Program.trace, Program.database])
@pytest.mark.parametrize("step", CASES)
def test_each_fault_gets_its_rule_and_every_moment_one_cause(tmp_path, step, saved):
    diagnosis = examined(saved(looped(step), tmp_path))
    assert rules(diagnosis) == CASES[step]
    (summary,) = diagnosis.timelines
    assert sum(summary.breakdown_us.values()) == pytest.approx(summary.wall_us)
    assert sum(finding.saving_us for finding in diagnosis.findings) <= summary.wall_us
    assert all(len(lane.busy) == 300 for lane in summary.lanes)
    assert made.SECRET not in diagnosis.model_dump_json()


@pytest.mark.parametrize(
    ("step", "cure"),
    [
        (slow_loader, "num_workers=4"),
        (slow_loader, "pin_memory=True"),
        (exposed_copies, "second stream"),
        (made.launch_bound, "tritonize.graphed(fn_or_module, example_inputs)"),
    ],
)
def test_advice_follows_what_the_trace_shows(tmp_path, step, cure):
    assert cure in examined(looped(step).trace(tmp_path)).findings[0].advice


def rewritten(path, change):
    trace = json.loads(path.read_text())
    for event in trace["traceEvents"]:
        change(event)
    path.write_text(json.dumps(trace))
    return path


@pytest.mark.parametrize("ahead", [-2000, 300])
@pytest.mark.parametrize("step", [made.healthy, made.host_sync, made.launch_bound])
def test_a_gpu_clock_that_is_off_changes_no_finding(tmp_path, step, ahead):
    def shift(event):
        if event.get("cat") in ("kernel", "gpu_memcpy"):
            event["ts"] += ahead

    assert rules(examined(rewritten(looped(step).trace(tmp_path), shift))) == CASES[step]


def test_a_few_late_kernels_do_not_move_the_clock(tmp_path):
    def delay(event):
        if event.get("cat") == "kernel":
            event["ts"] += 3000

    notes = examined(rewritten(looped(python_work, 4).trace(tmp_path), delay)).notes
    assert not any("clock" in note for note in notes)


def test_syncs_are_found_without_correlation_ids(tmp_path):
    trace = rewritten(looped(made.host_sync).trace(tmp_path), lambda event: event.pop("args", None))
    assert rules(examined(trace)) == ["host-sync"]


def test_a_wait_for_launches_is_called_an_upper_bound(tmp_path):
    assert "upper bound" in examined(looped(made.launch_bound).trace(tmp_path)).findings[0].evidence


def test_copies_that_nothing_could_hide_are_noted(tmp_path):
    def step(program):
        program.copy("HtoD (Host -> Device)", 5000, 64 << 20)
        program.kernel("gemm", 50)

    assert "receives copies" in examined(looped(step).trace(tmp_path)).notes[0]


def test_idle_time_without_a_rule_is_noted(tmp_path):
    assert "launches nothing" in examined(looped(python_work).trace(tmp_path)).notes[0]


def started_up(loading=50_000):
    program = Program()
    program.call("cudaMalloc", 80_000)
    for _ in range(20):
        program.copy("HtoD (Pageable -> Device)", 2000, 16 << 20)
        program.sync()
    program.call("cuModuleLoadData", loading)
    for _ in range(100):
        program.kernel("clear_cache", 20)
        program.kernel("being_tuned", 20)
        program.sync()
    return program


@pytest.mark.parametrize("step", [made.healthy, made.host_sync, made.launch_bound])
def test_only_the_steady_state_is_judged(tmp_path, step):
    program = looped(step, 300, started_up())
    program.call("cuLibraryLoadData", 90_000)
    program.kernel("final_sum", 10)
    diagnosis = examined(program.trace(tmp_path))
    assert rules(diagnosis) == CASES[step]
    assert "start-up" in diagnosis.notes[0]


def test_seconds_of_loading_at_start_up_rank_last(tmp_path):
    program = looped(made.host_sync, 300, started_up(loading=4e6))
    assert rules(examined(program.trace(tmp_path))) == ["host-sync", "module-loading"]


def test_the_profilers_own_time_is_no_fault(tmp_path):
    def step(program):
        program.kernel("gemm", 100)
        program.event("overhead", "Activity Buffer Request", program.now, 500, 0)
        program.now += 500

    assert rules(examined(looped(step).trace(tmp_path))) == []


@pytest.mark.parametrize(("cause", "expected"), [(2, ["page-faults"]), (1, [])])
def test_pages_moved_on_demand_are_a_fault_and_prefetched_ones_are_not(tmp_path, cause, expected):
    moves = (
        "INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY SELECT start, start + 400000, globalPid, 0, 0, 0, "
        f"65536, 11, 4, 4, {cause} FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE end - start > 400000"
    )
    diagnosis = examined(looped(made.healthy).database(tmp_path, moves))
    assert rules(diagnosis) == expected
    assert all(finding.subject == "gemm" for finding in diagnosis.findings)


@needs_shared
@pytest.mark.parametrize(
    ("name", "top"),
    [
        ("h100/healthy_matmul", []),
        ("h100/launch_bound", ["launch-bound"]),
        ("h100/item_syncs", ["host-sync"]),
        ("h100/pageable_copies", ["pageable-copy"]),
        ("h100/slow_dataloader", ["data-loading"]),
        ("h100/unfused_pointwise", ["unfused"]),
        ("public/torch_trace/resnet50_dataloader_workers0", ["data-loading"]),
        ("public/torch_trace/resnet50_dataloader_workers4", []),
        ("public/torch_trace/a100_nccl", ["launch-bound"]),
        ("public/torch_trace/mi300_vllm_graph", []),
        ("public/torch_trace/dataloader_no_gpu", []),
    ],
)
def test_recorded_traces(name, top):
    assert rules(examined(SHARED / f"{name}.json.gz"))[:1] == top


@needs_shared
def test_recorded_nsys_files():
    export = examined(SHARED / "public/nsys_sqlite/flameox_2025.5.2.sqlite")
    assert (rules(export), export.timelines[0].device) == ([], "NVIDIA GeForce RTX 3060")
    tables = examined(*sorted((SHARED / "public/nsys_csv").iterdir()))
    assert rules(tables) == ["launch-bound", "unfused"]
    assert len(tables.not_measured) == 2


@pytest.mark.parametrize(("python_us", "found"), [(150, []), (900, ["launch-bound"])])
def test_a_graph_is_not_blamed_for_its_tracing_nor_told_to_become_one(tmp_path, python_us, found):
    program = Program()
    for _ in range(60):
        program.kernel("copy_in", 2)
        start = max(program.now + 10, program.free[7])
        program.call("cudaGraphLaunch", 400)
        for node in range(50):
            program.event("kernel", "node", start + 6 * node, 6, 7, correlation=program.links)
        program.free[7] = start + 300
        program.now += python_us
    diagnosis = examined(program.trace(tmp_path))
    assert rules(diagnosis) == found
    assert all("Capture more" in finding.advice for finding in diagnosis.findings)
