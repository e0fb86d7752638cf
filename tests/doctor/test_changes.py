"""What `--before` makes of two diagnoses."""

from report.diagnosed import everything, finding

from tritonize.doctor.changes import with_changes
from tritonize.records.diagnosis import (
    CpuSummary,
    Diagnosis,
    KernelSummary,
    Source,
    TimelineSummary,
    Unmeasured,
)


def read(kind, **parts):
    return Diagnosis(sources=[Source(file="", format="Invented", kind=kind)], **parts)


def changes(before, now, kind):
    own = [change for change in with_changes(before, now).changes if change.kind == kind]
    return {c.rule or c.subject: (c.state, c.before_us, c.after_us) for c in own}


def profiled(launches, time_us, gaps=(), **savings):
    return read(
        "kernel",
        kernels=[KernelSummary(name="kernel", launches=launches, time_us=time_us)],
        findings=[finding(rule, saving_us=us) for rule, us in savings.items()],
        not_measured=[Unmeasured(rules=[rule], subjects=["kernel"], command="") for rule in gaps],
    )


def traced(steps, findings=(), **parts):
    wall = sum(parts.values())
    timeline = TimelineSummary(wall_us=wall, gpu_busy_us=1, steps=steps, breakdown_us=parts)
    return read("timeline", timelines=[timeline], findings=findings)


def test_kernels_and_their_findings_are_compared_per_launch():
    before = profiled(1, 100, a=10, b=10, c=10, d=10)
    now = profiled(10, 500, b=50, c=200, d=102, e=30)
    assert changes(before, now, "kernel") == {"kernel": ("better", 100, 50)}
    assert changes(before, now, "finding") == {
        "a": ("gone", 10, None),
        "b": ("better", 10, 5),
        "c": ("worse", 10, 20),
        "d": ("same", 10, 10.2),
        "e": ("new", None, 3),
    }


def test_a_finding_that_was_not_measured_is_neither_gone_nor_new():
    full, basic = profiled(1, 9, spills=5), profiled(1, 9, gaps=["spills"])
    assert changes(full, basic, "finding") == {"spills": ("unknown", 5, None)}
    assert changes(basic, full, "finding") == {"spills": ("unknown", None, 5)}
    other = with_changes(full, traced(1, kernels=5))
    assert [change.state for change in other.changes] == ["unknown"]
    assert "another kind of profile" in other.notes[0]


def test_timelines_are_compared_per_step_and_by_rule():
    before = traced(2, [finding("host-sync", "a.py:3", saving_us=80)], gpu=100, waits=80, odd=0.1)
    now = traced(10, [finding("host-sync", "a.py:9", saving_us=50)], gpu=500, copies=100, odd=2)
    assert changes(before, now, "finding") == {"host-sync": ("better", 40, 5)}
    assert changes(before, now, "time") == {
        "total time": ("better", 90.05, 60.2),
        "gpu": ("same", 50, 50),
        "waits": ("better", 40, 0),
        "odd": ("same", 0.05, 0.2),
        "copies": ("worse", 0, 10),
    }


def test_a_finding_that_stays_gets_no_credit_for_one_that_is_fixed():
    norm, gelu, silu = (finding("unfused", name, saving_us=40) for name in ("norm", "gelu", "silu"))
    found = with_changes(traced(2, [norm, gelu, silu], gpu=200), traced(2, [norm], gpu=120))
    states = {c.subject: (c.state, c.before_us) for c in found.changes if c.kind == "finding"}
    assert states == {"norm": ("same", 20), "gelu, and 1 more": ("gone", 40)}


def test_without_steps_totals_are_compared_and_a_note_says_so():
    before, now = traced(2, gpu=100), traced(None, gpu=300)
    assert changes(before, now, "time")["gpu"] == ("worse", 100, 300)
    assert "totals are compared" in with_changes(before, now).notes[0]


def test_findings_without_times_go_by_their_number():
    two, one = read("kernel", findings=[finding(), finding()]), read("kernel", findings=[finding()])
    assert changes(two, one, "finding") == {"spills": ("better", None, None)}


def test_a_run_on_the_cpu_is_compared_by_its_time():
    before, now = (read("cpu", cpu=[CpuSummary(name="sum", wall_us=time)]) for time in (90, 30))
    assert changes(before, now, "time") == {"total time": ("better", 90, 30)}


def test_nothing_changes_against_itself():
    assert {change.state for change in with_changes(everything(), everything()).changes} == {"same"}
