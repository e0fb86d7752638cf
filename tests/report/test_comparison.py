"""What is a regression, and what is only noise."""

import random

import pytest
from report.invented import CACHED, CPU, GPU, NO_GPU, around, record, run

from tritonize.errors import InputError
from tritonize.records.measurement import Case
from tritonize.report.comparison import compare_results

UNTIMED = {"time": None, "machine": NO_GPU}


def launch_bound(device, wall):
    return {"time": device, "wall_us": around(wall)}


@pytest.mark.parametrize(
    "old, new, status",
    [
        ({}, {"time": 106}, "slower"),
        ({}, {"time": 104}, "same"),
        ({}, {"time": 90}, "faster"),
        ({"spread": 0.1}, {"time": 115, "spread": 0.1}, "same"),
        ({"time": 3.0}, {"time": 3.6}, "same"),
        (launch_bound(4, 12), launch_bound(4, 13), "same"),
        (launch_bound(4, 12), launch_bound(2, 30), "slower"),
        (launch_bound(4, 40), launch_bound(9, 40), "slower"),
        ({}, launch_bound(100, 150), "slower"),
        ({}, {"time": 1, "checked": "wrong"}, "broken"),
        ({}, {"time": 1, "flags": [CACHED]}, "broken"),
        ({}, {"time": None}, "broken"),
        ({}, {"checked": "unverifiable"}, "broken"),
        ({}, {"checked": "unchecked"}, "same"),
        ({"checked": "unchecked"}, {"checked": "unverifiable"}, "same"),
        ({"checked": "unverifiable"}, {"checked": "unverifiable", "time": 200}, "slower"),
        ({"checked": "unverifiable"}, {"checked": "wrong"}, "broken"),
        ({"checked": "wrong"}, {"time": 500}, "mended"),
        ({"time": None}, {"time": None}, "untimed"),
        (UNTIMED, UNTIMED, "untimed"),
        (UNTIMED, UNTIMED | {"checked": "wrong"}, "broken"),
    ],
)
def test_the_status_of_one_row(old, new, status):
    comparison = compare_results([record(**old)], [record(**new)], 0.05)
    assert [row.status for row in comparison.rows] == [status]
    assert comparison.regressions == (status in ("slower", "broken"))


def test_many_noisy_rows_raise_no_alarm_and_hide_no_real_one():
    noise = random.Random(0)
    old, new = (
        [record(time=noise.gauss(100, 3), size=size, spread=0.059) for size in range(1500)]
        for _ in range(2)
    )
    assert any(b.device_us.low > a.device_us.high for a, b in zip(old, new, strict=True))
    new[7] = record(time=150, size=7, spread=0.059)
    comparison = compare_results(old, new, 0.05)
    assert (comparison.regressions, comparison.rows[0].inputs) == (1, "f32[7]")


def test_other_inputs_or_settings_are_on_one_side_only():
    tf32 = record(case=Case(problem="softmax", inputs=["f32[1024]"], tf32=True))
    comparison = compare_results([record(), record(size=2)], [record(), tf32], 0.05)
    assert [row.inputs for row in comparison.only_old] == ["f32[2]"]
    assert [row.inputs for row in comparison.only_new] == ["f32[1024] --tf32"]
    with pytest.raises(InputError, match="in common"):
        compare_results([record()], [tf32], 0.05)


def test_devices_are_matched_and_crossed_only_when_told():
    both = [record(), record(time=5000, machine=CPU)]
    assert [row.ratio for row in compare_results(both, both[::-1], 0.05).rows] == [1, 1]
    with pytest.raises(InputError, match=r"Imaginary GPU.*Imaginary CPU.*--across-devices"):
        compare_results(both[:1], both[1:], 0.05)
    assert compare_results(both[:1], both[1:], 0.05, across_devices=True).regressions == 1
    with pytest.raises(InputError, match="not clear which"):
        compare_results(both, [record(**UNTIMED)], 0.05, across_devices=True)


def test_it_says_what_else_changed():
    case = record().case
    old = run(precision={"tf32": "off"}, case=case.model_copy(update={"sha256": "a"}))
    new = run(
        eager=240,
        precision={"tf32": "on"},
        case=case.model_copy(update={"sha256": "b"}),
        machine=GPU.model_copy(update={"versions": GPU.versions | {"torch": "2.14.0"}}),
    )
    torch, precision, source, drift = compare_results(old, new, 0.05).differences
    assert (torch, precision) == ("torch was 2.13.0, and is 2.14.0.", "tf32 was off, and is on.")
    assert "source changed: softmax" in source and "+20%" in drift


def test_a_note_on_either_side_alone_is_shown():
    old, new = ([record(notes=[note, "On both."])] for note in ("Crowded.", "Throttled."))
    differences = compare_results(old, new, 0.05).differences
    assert differences == ["OLD notes: Crowded.", "NEW notes: Throttled."]


def test_a_task_that_now_fails_before_its_inputs_are_known_is_broken():
    crash = record(time=None, checked="unchecked", case=Case(problem="big"), task="big@2")
    comparison = compare_results(run(task="big@1"), [crash], 0.05)
    assert [(row.contender, row.status) for row in comparison.rows] == [("triton", "broken")]
