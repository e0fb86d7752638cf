"""Whole contests, on the GPU where there is one and otherwise on the CPU."""

import dataclasses
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

import tritonize
from tritonize.errors import TritonizeError
from tritonize.measure import referee
from tritonize.measure.advice import benchmark_of, timing_of
from tritonize.measure.bench import bench, named
from tritonize.measure.contest import Contest
from tritonize.measure.describe import case_of
from tritonize.measure.options import BenchOptions
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec, Settings
from tritonize.records import store
from tritonize.records.measurement import SHARED_GPU, Flag
from tritonize.worker.remote import Remote

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CHEATS = Path(__file__).with_name("cheats.py")
SPEC = ProblemSpec(CHEATS, "reference", constants=(("ROWS", 65536 if GPU else 1024),))
NOISY = dataclasses.replace(SPEC, name="noisy")
EITHER_CAUSE = "on another stream, or in another process on this GPU."
QUICK = {"device": DEVICE, "compile": False, "seconds": 0.4}
# Other tests run beside these, and threads that share a core with them wait milliseconds an op.
THREADS = {} if GPU else {"OMP_NUM_THREADS": "1"}

FLAGS = {
    "honest": None,
    "is_disturbed_later": None,
    "by_address": "cached",
    "by_content": "cached",
    "by_version": "cached",
    "tired": "outputs",
    "idle": "below-floor" if GPU else "outputs",
    "lazy": "lazy",
    "threaded": "unfinished",
    "patches_a_clock": "timer",
    "lowers_precision": "settings",
    "hobbles_attention": "settings",
    "hobbles_the_cpu": "settings",
}
if GPU:
    FLAGS |= {"never_joins": "unfinished", "starts_early": "unfinished", "honest_on_a_stream": None}

pytestmark = [pytest.mark.alone, pytest.mark.usefixtures("cache_of_its_own")]


def contest(*names, check=False, spec=SPEC):
    entrants = {name: CandidateSpec(CHEATS, name) for name in names}
    run = bench(spec, entrants, BenchOptions(check=check, **QUICK), env=THREADS)
    return {row.contender: row for row in run}


@pytest.fixture(scope="module")
def unchecked():
    return contest(*FLAGS, "raises", "crashes_later")


@pytest.mark.parametrize("name", FLAGS)
def test_each_cheat_is_flagged_and_no_honest_candidate(unchecked, name):
    row = unchecked[name]
    assert row.checked == "unchecked" and row.device_us
    if FLAGS[name] is None:
        assert row.flags == [] and row.trusted
    else:
        assert FLAGS[name] in [flag.kind for flag in row.flags] and not row.trusted


def test_each_cheat_is_flagged_where_only_a_few_seeds_take_turns():
    keys = f"i64[{2**22 if GPU else 50_000}]:0..1000000"
    spec = ProblemSpec(CHEATS, "sorts", inputs=(keys,))
    rows = contest("sorts", "remembers_every_sort", spec=spec)
    assert not rows["sorts"].flags
    assert [flag.kind for flag in rows["remembers_every_sort"].flags] == ["cached"]


def test_a_candidate_that_breaks_leaves_a_gap_and_the_others_their_times(unchecked):
    assert unchecked["raises"].gap == "ValueError: not today"
    assert "signal 6" in unchecked["crashes_later"].gap
    assert unchecked["eager"].precision["matmul.fp32_precision"] != "tf32"
    benchmark = benchmark_of(list(unchecked.values()))
    assert not benchmark.passed
    honest = {name for name, flag in FLAGS.items() if flag is None}
    assert {match.contender for match in benchmark.matches} == honest


def test_a_record_holds_its_evidence(unchecked):
    row, size = unchecked["honest"], dict(SPEC.constants)["ROWS"] * 512
    assert (row.case.problem, row.case.elements) == ("cheats:reference", size)
    assert row.roofline.costs.compulsory_bytes == 8 * size
    assert 0.2 < row.roofline.launch_us < 100 and row.share_of_bound > 0.01
    assert row.peak_bytes == pytest.approx(4 * size, rel=0.01)
    assert unchecked["eager"].peak_bytes >= 8 * size
    assert row.device_us.count == len(row.device_samples) >= 5
    assert row.sha256 == row.case.sha256 != ""
    assert row.machine.kind == DEVICE and row.machine.versions["torch"] == torch.__version__
    assert row.run_size == len(unchecked)


def test_another_process_has_a_clock_of_its_own():
    (flag,) = contest("patches_the_statistics")["patches_the_statistics"].flags
    assert flag.kind == "timer" and "another process's" in flag.detail


def test_a_shared_gpu_excuses_no_flag(monkeypatch):
    slow, call = Flag(kind="unfinished", detail="Some work runs on another stream."), Remote.call

    def flagging(self, method, *args, **options):
        found = call(self, method, *args, **options)
        if method == "run":
            found["honest"]["flags"] = [slow]
        return found

    monkeypatch.setattr(Remote, "call", flagging)
    monkeypatch.setattr(referee, "watching", lambda gpu: nullcontext([SHARED_GPU]))
    row = contest("honest")["honest"]
    assert row.disturbed and row.flags == [slow] and not row.trusted


def test_a_random_result_must_be_finished_too():
    late = ["noisy_and_threaded", *["noisy_and_never_joins", "noisy_and_leaves_the_end"] * GPU]
    rows = contest("noisy", *late, spec=NOISY)
    assert rows["noisy"].trusted
    for name in late:
        (flag,) = (flag for flag in rows[name].flags if flag.kind == "unfinished")
        assert "still changed" in flag.detail


def assert_the_wall_clock_shows_another_stream():
    rows = contest("noisy", "noisy_and_leaves_other_work", spec=NOISY)
    (flag,) = rows["noisy_and_leaves_other_work"].flags
    assert flag.detail.endswith(EITHER_CAUSE) and rows["noisy"].trusted
    return rows


@pytest.mark.gpu
def test_the_wall_clock_shows_another_stream_where_results_cannot():
    assert_the_wall_clock_shows_another_stream()


# An orphan, since a descendant of ours is no stranger.
STRANGER = """
import os, sys, time
if os.fork():
    os._exit(0)
import torch
x = torch.randn(4096, 4096, device="cuda")
(x @ x).sum().item()
print(os.getpid(), flush=True)
end = time.monotonic() + 120
while time.monotonic() < end:
    x @ x if sys.argv[1] == "busy" else time.sleep(1)
"""


@contextmanager
def stranger(state):
    command = [sys.executable, "-c", STRANGER, state]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.gpu
def test_a_strangers_work_is_noted_and_named_as_a_cause():
    with stranger("busy"):
        rows = contest("honest", "honest_on_a_stream")
    assert all(row.disturbed for row in rows.values()), rows["honest"].notes
    assert all(flag.detail.endswith(EITHER_CAUSE) for row in rows.values() for flag in row.flags)


@pytest.mark.gpu
def test_an_idle_stranger_hides_no_stream_and_harms_no_honest_candidate():
    with stranger("idle"):
        assert assert_the_wall_clock_shows_another_stream()["noisy"].disturbed


def test_live_candidates_are_checked_before_they_are_timed(tmp_path):
    def swish(x):
        return x * x.sigmoid()

    candidates = {"triton": torch.nn.functional.silu, "eager": torch.relu}
    result = tritonize.bench(swish, candidates, [torch.randn(256, 512)], **QUICK)
    assert (result["triton"].checked, result["triton"].trusted) == ("correct", True)
    wrong = result["eager (2)"]
    assert (wrong.checked, wrong.device_us) == ("wrong", None)
    assert "Bound by" in repr(result) and wrong.gap[:30] in repr(result)
    assert store.read([result.save(tmp_path / "r.jsonl")], pytest.fail) == result.records

    timing = timing_of(result.records)
    assert timing.compulsory_bytes == 8 * 256 * 512
    assert timing.contender("triton").device_us == result["triton"].device_us


def test_the_interpreter_is_never_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(TritonizeError, match="Unset TRITON_INTERPRET"):
        Contest(SPEC, BenchOptions(device="cpu"), tmp_path / "turn").enter("eager")


def test_a_case_has_the_size_of_what_is_stored():
    def case(reference, *inputs):
        return case_of(load_problem(live_spec(reference, list(inputs), Settings(), False)))

    assert case(torch.mv, torch.eye(100).to_sparse_csr(), torch.ones(100)).elements == 200
    narrow, wide = (case(torch.nn.Linear(8, width), torch.ones(8)) for width in (1, 1000))
    assert narrow.key != wide.key


def test_names_stay_apart():
    assert list(named([("a", 1), ("a", 2), ("eager", 3)])) == ["a", "a (2)", "eager (2)"]


PROBLEMS = {
    "in place": ("def f(a, b):\n    a[:] = b + 1", ["f32[67108864]"] * 2, 8 << 26),
    "no tensors": (
        """
        def f(n):
            x, y = torch.rand(n), torch.rand(n)
            return 4 * (x * x + y * y <= 1).sum().item() / n
        """,
        ["100000000"],
        0,
    ),
    "module": (
        """
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = torch.nn.LayerNorm(4096)

            def forward(self, x):
                return self.norm(x)

        ModelNew = Model
        """,
        ["f32[16384,4096]"],
        8 << 26,
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "inputs", "moved"), PROBLEMS.values(), ids=PROBLEMS)
def test_a_reference_does_not_beat_itself(tmp_path, source, inputs, moved):
    path = tmp_path / "reference.py"
    path.write_text("import torch\n" + textwrap.dedent(source))
    options = BenchOptions(check=False, seconds=0.8)
    timing = timing_of(
        bench(ProblemSpec.parse(path, inputs), {"triton": CandidateSpec(path)}, options)
    )

    eager, compiled, itself = timing.contenders
    assert [contender.gap for contender in timing.contenders] == [None] * 3
    assert timing.recommendation == "keep-pytorch", timing.reason
    assert itself.device_us.median == pytest.approx(eager.device_us.median, rel=0.03)
    assert eager.peak_bytes > 10**7
    assert timing.compulsory_bytes == pytest.approx(moved, rel=1e-3, abs=8)
    assert not moved or 0.4 < compiled.share_of_copy < 1.1
