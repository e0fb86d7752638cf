"""What `optimize`, `bench`, `compare` and `env` print, at any width."""

import pytest
from report.invented import roofline, run
from rich.console import Console

from tritonize.cli.output import show
from tritonize.measure.advice import benchmark_of, timing_of
from tritonize.records.environment import Environment, Finding
from tritonize.records.optimization import Optimization
from tritonize.records.verdict import Method
from tritonize.report.changes import comparison_report
from tritonize.report.columns import Columns
from tritonize.report.comparison import compare_results
from tritonize.report.environment import environment_report
from tritonize.report.measurements import benchmark_report
from tritonize.report.optimization import optimization_report

PROBLEM = "level2/a_rather_long_problem_name"
RUN = run(problem=PROBLEM, roofline=roofline(2 * 10**8, 10**6), share_of_bound=0.66)
NOTE = "Another process was on the GPU. Any work of theirs is in these times."


def printed(report, width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        for part in report:
            console.print(part, soft_wrap=hasattr(part, "plain"))
    return capture.get()


def optimized(share=0.66, **fields):
    timing = timing_of(RUN)
    rows = [row.model_copy(update={"share_of_bound": share}) for row in timing.contenders]
    timing = timing.model_copy(update={"contenders": rows, "notes": [NOTE]})
    usual = {"name": "softmax", "verdict": "correct", "method": Method(), "kernels": ["rows"]}
    usual |= {key: [] for key in ("failures", "limits", "torch_ops", "domain", "tuned")}
    usual |= {"timed": True, "timing": timing, "recommendation": "use", "reason": timing.reason}
    return Optimization(**usual | {"seconds": 9, "output": "out/fast.py"} | fields)


def compared():
    return comparison_report(compare_results(RUN, run(problem=PROBLEM, triton=150), 0.05, False))


def surveyed():
    detail = "needs a GPU, and a torch that is built for one, as well as patience"
    checks = [Finding(name="python-headers", state="skipped", detail=detail)]
    found = Environment(versions={"system": "Linux"}, gpus=[], checks=checks, tools=[], extras=[])
    return environment_report(found)


REPORTS = {
    "optimize": (lambda: optimization_report(optimized()), "torch.compile 150.0 2.00x 66%"),
    "bench": (lambda: benchmark_report(benchmark_of(RUN)), "torch.compile 150.0 2.00x 66%"),
    "compare": (compared, f"{PROBLEM} f32[1024] +50.0% slower"),
    "env": (surveyed, "python-headers patience"),
}


@pytest.mark.parametrize("width", [40, 60, 80, 200])
@pytest.mark.parametrize("command", REPORTS)
def test_no_word_is_broken_and_no_line_ends_in_a_space(command, width):
    report, words = REPORTS[command]
    text = printed(report(), width)
    assert {*words.split()} <= {*text.split()}
    assert [line for line in text.splitlines() if line != line.rstrip()] == []


def test_optimize_and_bench_print_the_same_table():
    table = printed(benchmark_report(benchmark_of(RUN))).splitlines()[1:5]
    assert "of bound" in table[0]
    assert "\n".join(table) in printed(optimization_report(optimized()))
    assert "of copy" in printed(optimization_report(optimized(share=None)))


def test_optimize_is_told_the_notes_and_the_bound_of_its_run():
    notes = [[NOTE], [NOTE], ["Its own.", NOTE]]
    timing = timing_of([x.model_copy(update={"notes": n}) for x, n in zip(RUN, notes, strict=True)])
    assert (timing.notes, timing.contender("triton").share_of_bound) == ([NOTE], 0.66)


def test_optimize_says_what_disturbed_it_and_what_to_do_next():
    text = printed(optimization_report(optimized()))
    assert NOTE in text and text.endswith("from fast import softmax\n")
    assert "no Triton kernel" not in text
    text = printed(optimization_report(optimized(kernels=[], output="my file.py")))
    assert "holds no Triton kernel" in text and "Next:" not in text


def test_optimize_gives_each_sentence_of_its_advice_a_line():
    sentences = [
        "Keep PyTorch: eager is 1.50x as fast as the file.",
        "torch.compile was not timed.",
    ]
    record = optimized(reason=" ".join(sentences), recommendation="keep-pytorch")
    assert printed(optimization_report(record)).splitlines()[-2:] == sentences


def test_bench_names_only_the_ceilings_that_matter_and_where_it_wrote():
    stored = benchmark_of(RUN).model_copy(update={"output": "r.jsonl", "csv": "r.csv"})
    assert printed(benchmark_report(stored)).splitlines()[-3:] == [
        "Ceilings: L2 5,500 GB/s, memory 3,000 GB/s, fp32 50 TFLOP/s.",
        "Added 3 records to r.jsonl.",
        "Wrote r.csv.",
    ]


@pytest.mark.parametrize(("width", "lines"), [(80, 2), (30, 3)])
def test_a_remark_moves_below_a_row_that_it_does_not_fit_beside(width, lines):
    table = Columns("", ["now us"])
    table.add("4096", "2.00", remark="added: BLOCK=2048")
    text = printed([table], width)
    assert len(text.splitlines()) == lines and max(map(len, text.splitlines())) <= width
    assert "added:BLOCK=2048" in "".join(text.split())


def test_a_table_that_becomes_lists_has_its_heading_once():
    table = Columns("2 of 8 kernels", ["time", "occupancy"])
    table.add("scale", "9 us", "80%")
    table.add("shift", "4 us", "12%")
    lines = printed([table], 24).splitlines()
    assert lines[:4] == ["2 of 8 kernels:", "scale", "  time: 9 us", "  occupancy: 80%"]
    assert lines[4] == "shift"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color(monkeypatch, capsys, no_color):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    if not no_color:
        monkeypatch.delenv("NO_COLOR")
    show(optimized(), compared(), as_json=False)
    assert ("31m" in capsys.readouterr().out) != bool(no_color)
