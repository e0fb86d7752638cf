"""The gate, the lanes and the limits, with devices and work that are pretended."""

import contextlib
import math
import os
import random
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from tritonize.errors import TritonizeError
from tritonize.records.measurement import Machine
from tritonize.suite import lanes
from tritonize.suite.isolation import Stopped, Watch, isolated
from tritonize.suite.lanes import Lane
from tritonize.suite.local import run_locally
from tritonize.suite.sources import Sources
from tritonize.suite.task import Result, Task

QUIET = SimpleNamespace(step=lambda task, step: None, note=lambda text: None)


def run(count, jobs, perform, deadline=math.inf):
    tasks = [Task(str(n), str(n), Sources("p.py", {})) for n in range(count)]
    machine = Machine(device="fake", kind="cuda")
    fakes = [Lane(machine, {"GPU": str(n)}, seats) for n, seats in enumerate(jobs)]
    return run_locally(tasks, fakes, perform, QUIET, 60, deadline)


def test_nothing_else_runs_on_a_gpu_while_a_task_is_alone():
    busy, lock, company, most = Counter(), threading.Lock(), [], Counter()

    @contextlib.contextmanager
    def using(gpu):
        with lock:
            busy[gpu] += 1
            most[gpu] = max(most[gpu], busy[gpu])
        time.sleep(random.random() / 200)
        yield
        with lock:
            busy[gpu] -= 1

    def perform(task, lane, watch):
        gpu = lane.env["GPU"]
        for _ in range(int(task.name) % 3):  # Some tasks fail before they are timed.
            with using(gpu):
                pass
            with contextlib.suppress(ZeroDivisionError), watch.alone():
                company.append(busy[gpu])
                with using(gpu):
                    company.append(busy[gpu] - 1)
                1 / (int(task.name) % 2)
        with using(gpu):
            return Result(task, [])

    assert sorted(int(result.task.name) for result in run(120, [4, 3], perform)) == [*range(120)]
    assert set(company) == {0}
    assert most == {"0": 4, "1": 3}


def test_gpus_time_at_once_and_each_gets_a_task_before_any_gets_two():
    both = threading.Barrier(2, timeout=10)

    def perform(task, lane, watch):
        with watch.alone():
            both.wait()
        return Result(task, [])

    assert len(list(run(2, [4, 4], perform))) == 2


def test_turns_follow_one_another_without_waiting_for_more_preparation():
    events, started = [], threading.Barrier(3, timeout=10)

    def perform(task, lane, watch):
        started.wait()
        for turn in ("tune", "time"):
            with watch.alone():
                events.append(turn)
            events.append("go on")
        return Result(task, [])

    list(run(3, [3], perform))
    assert events == [step for step in ("tune", "go on", "time", "go on") for _ in range(3)]


@pytest.mark.parametrize(("jobs", "tries"), [(3, 2), (1, 1)])
def test_a_task_that_ran_out_of_memory_in_company_runs_again_on_its_own(jobs, tries):
    resident, seen = set(), []

    def perform(task, lane, watch):
        resident.add(task.name)
        time.sleep(0.02)
        if task.name == "1":
            seen.append(set(resident))
        resident.remove(task.name)
        return Result(task, [], crowded=task.name == "1")

    assert sorted(result.task.name for result in run(5, [jobs], perform)) == list("01234")
    assert (len(seen), seen[-1]) == (tries, {"1"})


def test_the_deadline_ends_tasks_that_run_and_tasks_that_wait_at_the_gate():
    ended = []

    def perform(task, lane, watch):
        if task.name == "0":
            return Result(task, [])
        try:
            with watch.alone():
                assert watch.stop.wait(10)
                raise Stopped
        finally:
            ended.append(task.name)

    assert [r.task.name for r in run(9, [3], perform, time.monotonic() + 0.3)] == ["0"]
    assert 1 <= len(ended) <= 3


HOOKED = """
import os, time
def hang(hooks):
    with hooks.alone():
        hooks.progress(f"{os.getpid()} {hooks.folder}")
        time.sleep(60)
def wait(hooks):
    with hooks.alone():
        return "done"
def die(hooks):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def hooked(tmp_path, monkeypatch):
    (tmp_path / "hooked.py").write_text(HOOKED)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_hang_ends_and_gives_up_its_turn(hooked, monkeypatch):
    steps, clock = [], SimpleNamespace(monotonic=lambda: 100.0 * len(steps))
    monkeypatch.setattr("tritonize.suite.isolation.time", clock)
    turn = threading.Lock()
    with pytest.raises(TritonizeError, match="Timed out after 5 s"):
        isolated("hooked:hang", (), Watch(5, lambda: turn, steps.append))
    pid, folder = steps[0].split(" ", 1)
    assert not turn.locked() and not Path(folder).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_waiting_at_the_gate_is_not_on_the_clock(hooked, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tritonize.suite.isolation.time", SimpleNamespace(monotonic=lambda: now[0]))

    @contextlib.contextmanager
    def slow_gate():
        now[0] += 100
        yield
        now[0] += 100

    assert isolated("hooked:wait", (), Watch(5, slow_gate)) == "done"


def test_a_death_is_an_error(hooked):
    with pytest.raises(TritonizeError, match="died of signal 9"):
        isolated("hooked:die", (), Watch(60))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["GPU-aa", "GPU-bb", "GPU-cc"]),
        ("2, 0", ["GPU-cc", "GPU-aa"]),
        ("GPU-b,1", ["GPU-bb"]),
        ("1,7,0", ["GPU-bb"]),
        ("-1", [None]),
        ("", [None]),
    ],
)
def test_a_lane_for_each_visible_gpu(monkeypatch, visible, expected):
    def handle(index):
        if index > 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return "abc"[index]

    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu * 2}",
        "nvmlDeviceGetName": lambda gpu: "H100",
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=80 * 2**30),
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(lanes, "core_count", lambda: 12)
    monkeypatch.setattr(lanes, "machine_memory", lambda: 128 * 2**30)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = lanes.local_lanes("cuda")
    assert [lane.env.get("CUDA_VISIBLE_DEVICES") for lane in found] == expected
    assert sum(lane.jobs for lane in found) == 6
