"""`tritonize suite`, as a user runs it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tritonize.cli import main
from tritonize.records.store import read

COMMAND = [sys.executable, "-m", "tritonize", "suite"]
PROBLEM = """\
import torch

def f(x):
    return {}

def get_inputs():
    return [torch.randn(64)]
"""


def suite(*args, cwd):
    done = subprocess.run([*COMMAND, *args], cwd=cwd, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_a_folder_of_good_and_bad_problems_and_then_again(tmp_path):
    (tmp_path / "good.py").write_text(PROBLEM.format("x * 2"))
    (tmp_path / "crash.py").write_text("import os\nos.abort()\n" + PROBLEM.format("x"))
    done = suite(".", "-o", "out", "-j", "2", "--json", cwd=tmp_path)
    outcome = json.loads(done.stdout)
    crash, good = outcome["problems"]
    assert (good["failure"], good["output"]) == (None, "out/kernels/good_triton.py")
    assert "signal 6" in crash["failure"]
    (standing,) = outcome["standings"]
    assert (done.returncode, standing["problems"], standing["correct"]) == (1, 2, 1)
    assert "[2/2]" in done.stderr
    records = read([tmp_path / "out"], pytest.fail)
    contenders = [record.contender for record in records if record.case.problem == "good"]
    assert contenders == ["eager", "torch.compile", "triton"]
    assert "@triton.jit" in (tmp_path / good["output"]).read_text()

    again = suite(".", "-o", "out", "--only", "good", cwd=tmp_path)
    assert again.returncode == 0 and "1 of 1 problem correct" in again.stdout
    assert read([tmp_path / "out"], pytest.fail) == records
    assert "signal 6" in (tmp_path / "out/report.html").read_text()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_killed_suite_leaves_no_process_and_no_lock(tmp_path):
    hang = "import os, time\nopen(f'{os.getpid()}.pid', 'w')\ntime.sleep(600)\n"
    (tmp_path / "hang.py").write_text(hang)
    args = ["hang.py", "--candidates", ".", "-o", "out"]
    with subprocess.Popen([*COMMAND, *args], cwd=tmp_path) as first:
        while first.poll() is None and not (marks := list(tmp_path.glob("*.pid"))):
            time.sleep(0.1)
        second = suite(*args, cwd=tmp_path)
        first.kill()
    assert second.returncode == 2 and "Another suite" in second.stderr
    third = suite(*args, "--budget", "0.5", cwd=tmp_path)
    assert third.returncode == 1 and "The budget ran out with 1 problem left: hang" in third.stdout
    assert not is_running(marks[0].stem)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "no such file"),
        (["--device", "cpu"], "cannot be timed on a CPU"),
        (["--device", "tpu"], "cuda or cpu"),
        (["--rtol", "0"], "only for --candidates"),
        (["--budget", "nan"], "--budget"),
        (["--autocast", "int8"], "bfloat16"),
        (["--ray", "127.0.0.1:1"], "tritonize[ray]"),
    ],
)
def test_bad_usage_is_refused_before_any_work(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "argv", ["tritonize", "suite", "-o", "out", *args])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
