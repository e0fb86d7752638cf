"""Admission by memory, and turns that stop the other tasks."""

import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tritonize.measure import SUITE_PID, quiet
from tritonize.problem.spec import ProblemSpec
from tritonize.records.measurement import Machine
from tritonize.suite.admission import UNKNOWN, Need, needs_of
from tritonize.suite.footprint import footprint
from tritonize.suite.isolation import isolated
from tritonize.suite.lanes import Lane
from tritonize.suite.local import run_locally
from tritonize.suite.pauses import can_pause
from tritonize.suite.sources import Sources, gathered
from tritonize.suite.task import Result, Task
from tritonize.worker import Worker, WorkerError
from tritonize.worker.limits import family_of, parents_now
from tritonize.worker.nursery import nursery
from tritonize.worker.turns import SPARE_BYTES

GIB = 2**30
QUIET = SimpleNamespace(step=lambda task, step: None, note=lambda text: None)
MACHINE = Machine(device="fake", kind="cuda")
linux = pytest.mark.skipif(not can_pause(), reason="It needs /proc.")

LARGE = """
import torch
def chain(x):
    return x.exp().sin().cos().sum(1)
def get_inputs():
    return [torch.rand(2**15, 2**15)]
"""


def tasks(count):
    return [Task(str(n), str(n), Sources("p.py", {})) for n in range(count)]


def test_tasks_in_flight_fit_the_gpu_and_small_ones_run_beside_large_ones(monkeypatch):
    sizes = [3] * 20 + [28] * 6 + [55, 100]
    needs = {str(n): Need(size * GIB) for n, size in enumerate(sizes)}
    monkeypatch.setattr("tritonize.suite.local.needs_of", lambda *_: needs)
    flying, lock, seen = [], threading.Lock(), []

    def perform(task, lane, watch):
        size = sizes[int(task.name)]
        assert int(lane.env[SPARE_BYTES]) > size * GIB
        with lock:
            flying.append(size)
            seen.append(sorted(flying))
        time.sleep(0.05)
        with lock:
            flying.remove(size)
        return Result(task, [])

    lanes = [Lane(MACHINE, {}, 10, 80 * GIB)]
    assert len(list(run_locally(tasks(28), lanes, perform, QUIET, 60, math.inf, True))) == 28
    assert all(sum(company) <= 76 or company == [100] for company in seen)
    assert any(company[-1] > 3 and len(company) >= 6 for company in seen)


def test_a_footprint_counts_what_is_alive_at_once(tmp_path):
    (tmp_path / "chain.py").write_text(LARGE)
    found = footprint(ProblemSpec.parse(tmp_path / "chain.py"))
    assert (found.inputs, found.made, found.results) == (4 * GIB, 8 * GIB, 2**17)
    assert found.on_host < 2**20


@pytest.mark.slow
def test_a_problem_that_cannot_be_sized_is_still_admitted(tmp_path):
    found = []
    for name, text in {"dies": "import os; os._exit(1)", "chain": LARGE}.items():
        (tmp_path / f"{name}.py").write_text(text)
        found.append(Task(name, name, gathered(tmp_path / f"{name}.py")))
    needs = needs_of(found, lambda: True)
    assert needs["dies"] == UNKNOWN and needs["chain"].gpu > 16 * GIB


def test_a_turn_waits_for_the_kernels_that_others_had_queued(monkeypatch):
    waits, now = iter([2e-3, 1e-5, 2e-3, *[1e-5] * 6]), [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda seconds: None)
    monkeypatch.setattr(quiet, "time", clock)
    monkeypatch.setattr(quiet, "hold_stream", lambda us: now.insert(0, now[0] + next(waits)))
    monkeypatch.setenv(SUITE_PID, "1")
    quiet.until_quiet()
    assert next(waits, None) is None


HOOKED = """
import os, subprocess, time
from pathlib import Path
from tritonize.worker import turns

def until(condition):
    for _ in range(500):
        if condition():
            return True
        time.sleep(0.01)

def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"

def busy(hooks, folder):
    child = subprocess.Popen(["sleep", "60"])
    (folder / "part").write_text(f"{os.getpid()} {child.pid}")
    (folder / "part").rename(folder / "pids")
    while not (folder / "done").exists():
        time.sleep(0.01)
    child.kill()
    return True

def timed(hooks, folder, seconds=0):
    until((folder / "pids").exists)
    pids = (folder / "pids").read_text().split()
    with turns.heavy.get()():
        fine = not any(map(is_stopped, pids))
    with hooks.alone(), turns.heavy.get()():
        fine &= bool(until(lambda: all(map(is_stopped, pids))))
        (folder / "stopped").touch()
        time.sleep(seconds)
    fine &= bool(until(lambda: not any(map(is_stopped, pids))))
    (folder / "done").touch()
    return fine and hooks.spent() > 0
"""


def two_tasks(folder, seconds=0):
    def perform(task, lane, watch):
        name, args = ("busy", ()) if task.name == "0" else ("timed", (seconds,))
        assert isolated(f"hooked:{name}", (Path(folder), *args), watch)
        return Result(task, [])

    return list(run_locally(tasks(2), [Lane(MACHINE, {}, 2)], perform, QUIET, 60, math.inf, True))


@linux
@pytest.mark.slow
def test_forked_workers_behave_as_others_do(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with nursery(["decimal", "no_such_module"], {}) as ready, Worker({"MARK": "1"}) as worker:
        pid = worker.call("os:getpid")
        assert ready and worker.call("os:getppid") != os.getpid()
        assert pid in family_of(os.getpid(), parents_now(guards=False))
        assert worker.call("os:getenv", "MARK") == "1"
        with pytest.raises(WorkerError, match="exited with status 3"):
            worker.call("os:_exit", 3)
        with pytest.raises(WorkerError, match="signal 6"):
            worker.call("os:abort")
        with pytest.raises(WorkerError, match="no answer within"):
            worker.call("time:sleep", 60, timeout=0.1)
        pid = worker.call("os:getpid")
    assert not Path(f"/proc/{pid}").exists()


@linux
def test_a_turn_stops_the_others_and_their_children_without_waiting(tmp_path, monkeypatch):
    (tmp_path / "hooked.py").write_text(HOOKED)
    monkeypatch.syspath_prepend(tmp_path)
    assert len(two_tasks(tmp_path)) == 2


@linux
@pytest.mark.slow
def test_a_suite_that_is_killed_during_a_turn_leaves_no_task_stopped(tmp_path):
    (tmp_path / "hooked.py").write_text(HOOKED)
    paths = [str(tmp_path), str(Path(__file__).parent)]
    code = (
        f"import sys; sys.path += {paths}; from test_sharing import *; two_tasks(sys.argv[1], 60)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as suite:
        while suite.poll() is None and not (tmp_path / "stopped").exists():
            time.sleep(0.05)
        suite.kill()
    task, child = map(int, (tmp_path / "pids").read_text().split())

    def is_gone(pid):
        try:
            return ") Z " in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return True

    assert any(time.sleep(0.05) or is_gone(task) for _ in range(200))
    if not is_gone(child):  # A worker has a guard for this.
        os.kill(child, 9)
