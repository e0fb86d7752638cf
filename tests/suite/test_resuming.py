"""What is stored, and what a second run takes from it. Attempts and page are pretended."""

import csv
import json
import uuid
from dataclasses import replace

import pytest

from tritonize.errors import InputError, TritonizeError
from tritonize.records import store
from tritonize.records.measurement import Case, Machine, Measurement
from tritonize.records.stamp import stamped
from tritonize.suite import folder
from tritonize.suite.discover import discover
from tritonize.suite.lanes import Lane, without_gpu
from tritonize.suite.progress import Progress
from tritonize.suite.run import Plan, run_suite
from tritonize.suite.task import Method, Result

NO_GPU = Machine(device="", kind="none")
SOURCE = stamped("kernel = 1\n")


class Bench:
    def __init__(self, output):
        self.plan, self.machine = Plan(output), NO_GPU
        self.tasks = discover([], Method(), ["fft", "spmv"]).tasks
        self.faults = {}

    def isolated(self, function, args, watch):
        function = function.rpartition(":")[2]
        if function == "described":
            return NO_GPU
        task = args[0]
        self.ran.add(task.name)
        if function in self.faults.get(task.name, ()):
            raise TritonizeError(f"{function} broke")
        case = Case(problem="stem", inputs=[task.name])
        common = {"run": uuid.uuid4().hex, "date": "2030-01-01", "case": case, "machine": NO_GPU}
        rows = [{"contender": "eager", "checked": "baseline"}]
        if function == "generated":
            rows.append({"contender": "triton", "checked": "correct", "source": SOURCE})
        return Result(task, [Measurement(**common, **row, run_size=len(rows)) for row in rows])

    def run(self, **changes):
        self.ran = set()
        return run_suite(self.tasks, replace(self.plan, **changes), Progress())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "out")
    monkeypatch.setattr("tritonize.suite.perform.isolated", bench.isolated)
    monkeypatch.setattr("tritonize.suite.run.local_lanes", lambda *_: [Lane(bench.machine)])
    monkeypatch.setattr("tritonize.report.page.render_page", repr)
    return bench


def test_failures_are_stored_counted_and_retried_only_when_asked(bench, tmp_path):
    bench.faults = {"fft_small": ["generated"]}
    bench.faults |= dict.fromkeys(["spmv_small", "spmv_large"], ("generated", "measured"))
    outcome = bench.run()
    (standing,) = outcome.standings
    assert (standing.problems, standing.correct, outcome.passed) == (4, 1, False)
    runs = {
        run[0].task.partition("@")[0]: run for run in folder.whole_runs(tmp_path / "out", print)
    }
    assert [(m.case.problem, m.contender, m.gap) for m in runs["fft_small"]] == [
        ("fft", "eager", None),
        ("fft", "triton", "generated broke"),
    ]

    bench.faults = {}
    assert (bench.run().resumed, bench.ran) == (4, set())
    outcome = bench.run(retry_failed=True, csv=tmp_path / "table.csv")
    assert bench.ran == {"fft_small", "spmv_small", "spmv_large"}
    assert outcome.passed and bench.run().passed
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == 8
    assert "broke" not in (tmp_path / "out/report.html").read_text()


def test_a_run_that_a_kill_cut_short_is_made_again(bench, capsys):
    bench.run()
    results = bench.plan.output / store.RESULTS
    results.write_bytes(results.read_bytes()[:-40])
    assert bench.run().passed
    assert bench.ran == {"fft_large"}
    assert "cut short" in capsys.readouterr().err
    assert bench.run().resumed == 4


def test_another_devices_results_are_not_this_ones(bench):
    bench.run()
    bench.machine = Machine(device="H100", kind="cuda")
    assert bench.run().resumed == 0


def test_another_count_of_threads_is_another_device(monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    assert without_gpu("cpu").threads == 77


def test_after_an_edit_is_undone_the_last_run_is_again_this_ones(bench, capsys):
    original = bench.tasks
    bench.run()
    assert "replaces" not in capsys.readouterr().err
    bench.tasks = [replace(original[0], function="edited"), *original[1:]]
    bench.faults = {original[0].name: ["generated"]}
    assert not bench.run().passed
    assert f"{original[0].name} replaces a run" in capsys.readouterr().err
    bench.tasks, bench.faults = original, {}
    assert bench.run().passed and bench.ran == {original[0].name}
    stored = store.latest(store.read([bench.plan.output / store.RESULTS], pytest.fail))
    assert not any(record.gap for record in stored)


def test_a_broken_problem_is_not_blamed_on_its_missing_candidate(bench):
    bench.tasks = [replace(bench.tasks[0], method=Method(generate=False))]
    bench.faults = {bench.tasks[0].name: ["measured"]}
    assert bench.run().problems[0].failure == "measured broke"


def test_a_spent_budget_leaves_the_problems_and_still_draws_the_page(bench):
    outcome = bench.run(budget=0)
    assert (outcome.ending, len(outcome.left), outcome.passed) == ("budget", 4, False)
    assert (bench.plan.output / "report.html").exists()


def test_ctrl_c_keeps_what_finished(bench, monkeypatch):
    def interrupt(self, result):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "finished", interrupt)
        outcome = bench.run()
    assert (outcome.ending, len(outcome.left)) == ("interrupted", 3)
    assert bench.run().resumed == 1


def test_generated_files_come_back_but_edits_stay(bench):
    bench.run()
    kernels = bench.plan.output / "kernels"
    (kernels / "fft_small_triton.py").unlink()
    (kernels / "fft_large_triton.py").write_text(SOURCE.replace("= 1", "= 2"))
    bench.run()
    assert (kernels / "fft_small_triton.py").read_text() == SOURCE
    assert "= 2" in (kernels / "fft_large_triton.py").read_text()


def test_a_folder_that_cannot_be_used_is_refused_before_any_work(bench):
    with folder.claimed(bench.plan.output), pytest.raises(InputError, match="Another suite"):
        bench.run()
    with pytest.raises(InputError, match="is a results file"):
        bench.run(csv=bench.plan.output / store.RESULTS)
    (bench.plan.output / store.RESULTS).write_text(json.dumps({"schema": 7}))
    with pytest.raises(InputError, match="schema 7"):
        bench.run()
    with pytest.raises(InputError, match="is a file"):
        bench.run(output=bench.plan.output / store.RESULTS)
    assert not bench.ran
