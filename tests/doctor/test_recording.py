"""`doctor -- COMMAND`. ncu and nsys are stand-in scripts; perf and torch are real."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tritonize.doctor.readers import read_profile
from tritonize.doctor.recording import ncu, perf, record, steady
from tritonize.doctor.recording.record import record_command
from tritonize.doctor.recording.running import run_command
from tritonize.environment.tools import try_tools
from tritonize.errors import TritonizeError
from tritonize.records.environment import Tool

PYTHON = sys.executable
DOCTOR = [PYTHON, "-m", "tritonize", "doctor", "--json"]
LOOP = """\
import sys, torch
torch.set_num_threads(1)
def step(x):
    y = x * 2
    y = y + 1
    return y.tanh()
def loop(steps, device="cpu"):
    x = torch.ones(64, 64, device=device)
    for _ in range(steps):
        step(x).sum().item()
"""


@pytest.fixture
def recorded(tmp_path):
    def recorded(*command, tool=None):
        return record_command([*map(str, command)], tool, tmp_path / "out", lambda line: None)

    return recorded


@pytest.fixture
def script(tmp_path):
    def script(text, name="train.py"):
        path = tmp_path / name
        path.write_text(text)
        path.chmod(0o755)
        return path

    return script


@pytest.fixture
def stand_in(script, tmp_path, monkeypatch):
    """A tool that passes its trial, and leaves its arguments and locale in `calls`."""

    def stand_in(name, body, **trial):
        head = f'#!/bin/sh\necho "$LC_ALL $*" >> {tmp_path}/calls\nout={tmp_path}/out\n'
        path = script(head + body, name)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        tool = Tool(**{"name": name, "state": "ok", "detail": "", "path": str(path), **trial})
        monkeypatch.setattr(record, "try_tools", lambda wanted: {wanted: tool})
        return tmp_path / "calls"

    return stand_in


def events(path, category):
    return [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == category]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_script_that_raises_is_recorded_with_its_lines(recorded, script, monkeypatch, capfd):
    monkeypatch.setattr(record, "try_tools", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(script("print('theirs')", "sitecustomize.py").parent))
    found = recorded(PYTHON, script(LOOP + "loop(200)\nprint(sys.argv[1])\n1 / 0"), "word")
    out, err = capfd.readouterr()
    assert not out and "theirs\nword" in err and "ZeroDivisionError" in err
    assert "exited with status 1" in found.notes[-1]
    (path,) = found.paths
    products = [op for op in events(path, "cpu_op") if op["name"] == "aten::mul"]
    lines = [e for e in events(path, "python_function") if e["name"].endswith("train.py(4): step")]
    assert products[0]["args"]["Input Dims"][0] == [64, 64]
    assert len(lines) == pytest.approx(len(products), rel=0.1)
    assert read_profile(path).timeline


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "no such command"),
        (["sh", "-c", "exit 3"], "exited with status 3"),
        (["sh", "-c", "kill -KILL $$"], "signal 9"),
        ([PYTHON, "-c", "pass"], "No Python that the hook reached imported torch"),
        ([PYTHON, "-I", "-S", "-c", "pass"], "hides the hook"),
    ],
)
def test_nothing_recorded_is_explained(recorded, command, message):
    with pytest.raises(TritonizeError, match=message):
        recorded(*command, tool="torch")


def test_a_child_in_its_own_session_does_not_outlive_the_command(tmp_path):
    ending = run_command(["sh", "-c", f"setsid sleep 60 & echo $! > {tmp_path}/pid"], {})
    assert ending.status == 0
    assert not Path(f"/proc/{int((tmp_path / 'pid').read_text())}").exists()


def test_a_command_that_will_not_stop_is_killed():
    command = ["sh", "-c", "trap '' TERM; sleep 60"]
    ending = run_command(command, {}, enough=lambda seconds: signal.SIGTERM, grace=0.1)
    assert ending.stopped and not ending.failed and ending.seconds < 20


def test_the_command_ends_even_if_we_are_killed(tmp_path):
    pid = tmp_path / "pid"
    command = ["sh", "-c", f"setsid sleep 60 & echo $! > {pid}; wait"]
    code = f"from tritonize.doctor.recording.running import *; run_command({command}, {{}})"
    with subprocess.Popen([PYTHON, "-c", code]) as process:
        assert wait_until(lambda: pid.exists() and pid.read_text())
        process.kill()
    assert wait_until(lambda: not Path(f"/proc/{int(pid.read_text())}").exists(), 10)


def test_a_program_without_torch_is_counted_by_perf(recorded, monkeypatch):
    if not try_tools("perf")["perf"].usable:
        pytest.skip("needs perf")
    monkeypatch.setenv("LC_ALL", "POSIX")
    monkeypatch.setattr(perf, "SECONDS", 0.3)
    found = recorded("sh", "-c", 'test "$LC_ALL" = POSIX && sleep 60', "hunter2")
    (run,) = read_profile(found.paths[0]).cpu
    assert run.name == "sh" and 0 < run.wall_us < 30e6 and "stopped" in found.notes[-1]
    assert "hunter2" not in found.paths[0].read_text()
    with pytest.raises(TritonizeError, match="status 3"):
        recorded("sh", "-c", "exit 3", tool="perf")


def test_ncu_leaves_clocks_alone_and_caps_launches(stand_in, tmp_path):
    calls = stand_in("ncu", '[ "$1" = --import ] && touch $out/ncu.csv || touch $out/ncu.ncu-rep')
    assert ncu.record_counters(["true"], tmp_path / "out", ["add", "ns::mul"]).name == "ncu.csv"
    call = calls.read_text().splitlines()[0]
    assert call.startswith("C --clock-control none ") and call.endswith(shutil.which("true"))
    assert "::regex:^(add|mul)$:1|2|" in call and "--launch-count 100" in call
    assert " ".join(ncu.NCU_ARGUMENTS) in call


@pytest.mark.parametrize(
    ("log", "status", "message"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission", 1, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("==ERROR== The application returned an error code (4).", 4, "exited with status 4"),
        ("==WARNING== No kernels were profiled.", 0, "launched no CUDA kernel"),
    ],
)
def test_ncu_says_why_it_recorded_nothing(stand_in, tmp_path, log, status, message):
    stand_in("ncu", f"echo '{log}' > $out/ncu.log; exit {status}")
    with pytest.raises(TritonizeError, match=message):
        ncu.record_counters(["true"], tmp_path / "out")


def test_denied_counters_fall_back_with_advice(stand_in, recorded, monkeypatch):
    stand_in("ncu", "", state="gap", version="2025.3", advice="Run as root.")
    monkeypatch.setattr(record, "_record_hooked", lambda *_: record.Recorded([Path("trace")]))
    found = recorded(PYTHON, "-c", "import torch", tool="ncu")
    assert found.paths == [Path("trace")] and "Run as root." in found.notes[0]


def test_a_cuda_binary_goes_to_nsys(stand_in, recorded, script):
    calls = stand_in("nsys", "touch $out/nsys.sqlite")
    found = recorded(script("\x7fELF\0.nv_fatbin\0", "solver"), "--size=3")
    assert found.paths[0].name == "nsys.sqlite"
    assert "--duration=30" in calls.read_text() and calls.read_text().endswith("solver --size=3\n")


def ops_named(names):
    common = {"ph": "X", "cat": "cpu_op", "pid": 1, "tid": 1, "dur": 5}
    return [{**common, "name": name, "ts": 10 * at} for at, name in enumerate(names)]


def test_the_first_pass_of_a_loop_is_cut():
    ops = ops_named("xy" + "abc" * 6)
    kept = steady.between(ops, steady.loop_start(ops), 1000)
    assert "".join(op["name"] for op in kept) == "abc" * 5
    assert steady.loop_start(ops_named("abcdefgh")) is None


def test_later_ops_get_the_lines_of_those_that_were_seen():
    ops = ops_named("abac" * 20)
    notes = [(10 * at, f"line {at % 4}") for at in range(24)] + [(240, None)]
    lines = [event["name"] for event in steady.line_events(ops, notes)]
    assert lines[:76] == [f"line {at % 4}" for at in range(76)]


OWN_PROFILER = """
with torch.profiler.profile() as theirs:
    loop(50)
assert any(row.count == 50 and row.key == "aten::tanh" for row in theirs.key_averages())
"""
WORKERS = """
if __name__ == "__main__":
    from torch.utils.data import DataLoader
    for x in DataLoader(torch.ones(99, 4), num_workers=1, multiprocessing_context="{}"):
        step(x)
"""
COMPILED = """
compiled = torch.compile(step, backend="eager", fullgraph=True)
for _ in range(3000):
    compiled(torch.ones(8))
"""
THREAD = """
import threading
thread = threading.Thread(target=loop, args=[9])
loop(50); thread.start(); thread.join()
import os; os._exit(0)
"""
ENDINGS = {
    "exit": "loop(50); sys.exit(0)",
    "own profiler": OWN_PROFILER,
    "own trace": OWN_PROFILER + "theirs.export_chrome_trace(__file__ + '.json.gz')",
    "forked workers": WORKERS.format("fork"),
    "spawned workers": WORKERS.format("spawn"),
    "compiled": COMPILED,
    "thread": THREAD,
}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_unchanged_scripts(recorded, script, no_gpu, name):
    found = recorded(PYTHON, script(LOOP + ENDINGS[name]))
    (path,) = found.paths
    assert len(found.notes) == 1, found.notes
    assert sum(op["name"] == "aten::tanh" for op in events(path, "cpu_op")) >= 10


@pytest.mark.slow
def test_another_environment_behind_a_shell_script(recorded, script, tmp_path, no_gpu):
    import torch

    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    for package in Path(torch.__file__).parents[1].iterdir():
        if "tritonize" not in package.name:
            (site / package.name).symlink_to(package)
    check = "import importlib.util; assert not importlib.util.find_spec('tritonize')"
    script(f"{LOOP}{check}\nloop(50)")
    found = recorded(script(f"#!/bin/sh\ncd {tmp_path}\nenv/bin/python -m train", "run.sh"))
    assert len(found.notes) == 1 and events(found.paths[0], "python_function")


@pytest.mark.slow
def test_an_endless_torchrun_gives_a_bounded_trace_a_rank(recorded, script, no_gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    endless = """
torch.distributed.init_process_group("gloo")
while True:
    with torch.profiler.record_function("step"):
        loop(5)
        torch.distributed.all_reduce(torch.ones(4))
"""
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    found = recorded(Path(PYTHON).with_name("torchrun"), *launch, script(LOOP + endless))
    assert [path.name for path in found.paths] == ["rank0.json", "rank1.json"]
    assert "stopped" in found.notes[-1]
    assert all(1e5 < path.stat().st_size < 64e6 for path in found.paths)


@pytest.mark.slow
def test_ctrl_c_diagnoses_what_there_is(script, tmp_path, no_gpu):
    path = script(f"{LOOP}loop(50); open('{tmp_path}/ready', 'w'); import time; time.sleep(600)")
    with subprocess.Popen(
        [*DOCTOR, "--", PYTHON, path],
        stdout=subprocess.PIPE,
        # A shell's background job inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert wait_until((tmp_path / "ready").exists)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 0 and any("interrupted" in note for note in result["notes"])


@pytest.mark.gpu
def test_a_gpu_loop_is_diagnosed_with_its_lines(script):
    chain = """
x = torch.ones(8192, 8192, device="cuda")
for _ in range(50):
    step(x)
torch.cuda.synchronize()
"""
    ran = subprocess.run([*DOCTOR, "--", PYTHON, script(LOOP + chain)], stdout=subprocess.PIPE)
    top = json.loads(ran.stdout)["findings"][0]
    assert top["rule"] == "unfused" and top["location"].startswith("train.py:")


@pytest.mark.gpu
def test_real_counters(tmp_path):
    from tritonize.environment import bare_kernel

    if not try_tools("ncu-counters")["ncu-counters"].usable:
        pytest.skip("needs ncu's counters")
    for names in ((), ["tritonize_trial"]):
        path = ncu.record_counters([PYTHON, "-I", "-S", bare_kernel.__file__], tmp_path, names)
        assert [kernel.name for kernel in read_profile(path).kernels] == ["tritonize_trial"]
