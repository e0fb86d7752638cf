"""What counts as correct, as fast, and in a mean."""

import pytest
from report.invented import CACHED, CPU, NO_GPU, around, record, run
from rich.console import Console

from tritonize.records.measurement import Case, Flag
from tritonize.report.summary import summarize, summary_report


def printed(records):
    console = Console(width=80)
    with console.capture() as capture:
        for part in summary_report(summarize(records)):
            console.print(part)
    return capture.get()


def test_failures_count_against_fast_p_and_stay_out_of_the_means():
    records = [
        *run(400, 100, 100, problem="much faster"),
        *run(110, 50, 100, problem="faster"),
        *run(130, None, 100, problem="noise", spread=0.2),
        *run(triton=1, problem="cheat", candidate={"flags": [CACHED]}),
        *run(triton=1, problem="wrong", candidate={"checked": "wrong"}),
        *run(problem="wrong later", candidate={"flags": [Flag(kind="outputs", detail="")]}),
        *run(triton=1, problem="unchecked", candidate={"checked": "unchecked"}),
        *run(triton=1, problem="unverifiable", candidate={"checked": "unverifiable"}),
        *run(triton=None, problem="crash", candidate={"checked": "unchecked"}),
        *run(problem="no candidate")[:2],
    ]
    [standing] = summarize(records).standings
    assert (standing.problems, standing.correct, standing.share_correct) == (10, 4, 0.4)
    once = dict.fromkeys(["flagged", "unchecked", "unverifiable", "failed", "missing"], 1)
    assert standing.failures == {"wrong": 2, **once}
    eager, compiled = standing.against
    assert (eager.fast_1, eager.fast_1_2, eager.compared, eager.ties) == (0.2, 0.1, 3, 1)
    assert eager.geomean == pytest.approx((4 * 1.1 * 1.3) ** (1 / 3))
    assert (compiled.fast_1, compiled.compared, compiled.ties, compiled.losses) == (0, 2, 1, 1)
    text = printed(records)
    assert "4 of 10 problems correct" in text and "1.79x of 3" in text and "2 wrong" in text


def test_a_ratio_never_crosses_runs():
    later = {"run": "second", "date": "2030-02-01"}
    records = [*run(200), record("eager", 900, **later), record("alone", 10, run="third")]
    triton, alone = summarize(records).standings
    assert triton.against[0].geomean == pytest.approx(2)
    assert (alone.against[0].geomean, alone.against[0].fast_1) == (None, 0)


def test_a_repeated_problem_counts_once_and_devices_stay_apart():
    records = [*run(200), *run(300, run="second"), *run(800, machine=CPU)]
    gpu, cpu = summarize(records).standings
    assert (gpu.problems, cpu.problems) == (1, 1)
    assert [gpu.against[0].geomean, cpu.against[0].geomean] == pytest.approx([3, 8])


def test_a_success_replaces_a_crash_that_had_no_inputs():
    crash = record(time=None, checked="unchecked", case=Case(problem="big"), task="big@1")
    [standing] = summarize([crash, *run(task="big@2")]).standings
    assert (standing.problems, standing.failures) == (1, {})


def test_without_a_gpu_correct_is_no_failure_and_no_speed():
    records = run(None, None, None, machine=NO_GPU)
    [standing] = summarize(records).standings
    assert (standing.share_correct, standing.failures, standing.against) == (1, {}, [])
    assert "Nothing was timed" in printed(records) and "fast_1" not in printed(records)


@pytest.mark.parametrize("time", [0, -1, float("nan")])
def test_an_impossible_time_is_no_win(time):
    [standing] = summarize(run(candidate={"device_us": around(time)})).standings
    assert (standing.against[0].fast_1, standing.failures) == (0, {"not timed": 1})


@pytest.mark.parametrize(
    "note",
    [
        "A thread waited for a free core 50% of the time, so these times may be far too long.",
        "Another process was on the GPU. Any work of theirs is in these times.",
    ],
)
def test_times_on_a_shared_device_are_pointed_out(note):
    calm = run(400, 100, 100, problem="calm", candidate={"notes": ["The GPU was throttled."]})
    records = [*calm, *run(400, 100, 100, problem="shared", candidate={"notes": [note]})]
    assert summarize(records).standings[0].disturbed == 1
    assert "may spoil 1 problem" in printed(records) and "spoil" not in printed(calm)
