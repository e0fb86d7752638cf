"""The guards are tried only on files and listeners that these tests make."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tritonize.errors import InputError
from tritonize.records.verdict import Failure
from tritonize.verify.trial import Run
from tritonize.worker import Limits, Worker, WorkerError, distrust
from tritonize.worker.bubblewrap import Cell, Policy
from tritonize.worker.limits import family_of, without_secrets
from tritonize.worker.sandbox import sandboxed

KEY = "made-up-for-this-test"


@pytest.fixture
def sandbox():
    found = sandboxed()
    if not found.active:
        pytest.skip(found.obstacle)
    return found


def inside(sandbox, code):
    """What a bare Python prints, or the name of its exception."""
    cell = Cell(Policy.asked_by(sandbox.env))
    command = cell.around([sys.executable, "-I", "-S", "-c", f"import os, socket\n{code}"])
    ran = subprocess.run(command, pass_fds=cell.descriptors, capture_output=True, text=True)
    cell.close()
    return ran.stderr.splitlines()[-1].partition(":")[0] if ran.returncode else ran.stdout.strip()


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def gone(pids):
    deadline = time.monotonic() + 10
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_a_listener_outside_cannot_be_reached(sandbox, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    with socket.socket(family) as listener, socket.socket(family) as outside:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else "listener")
        listener.listen()
        address = listener.getsockname()
        assert outside.connect_ex(address) == 0
        assert int(inside(sandbox, f"print(socket.socket({family:d}).connect_ex({address!r}))"))


def test_only_scratch_and_the_named_folders_can_be_written(sandbox, tmp_path):
    (work := tmp_path / "work").mkdir()
    assert inside(sandboxed([work]), f"open('{tmp_path}/no', 'w')") == "OSError"
    assert inside(sandboxed([work]), f"open('{work}/yes', 'w')") == ""
    assert [path.name for path in tmp_path.rglob("*")] == ["work", "yes"]
    cache = inside(sandbox, "os.mkdir(x := os.environ['TRITON_CACHE_DIR']); print(x)")
    assert cache.endswith("/triton")
    assert not Path(cache).parent.exists()


def test_it_sees_no_other_process_and_has_no_capability(sandbox):
    assert inside(sandbox, "print(*sorted(filter(str.isdigit, os.listdir('/proc'))))") == "1 2"
    assert "CapEff:\t0000000000000000" in inside(sandbox, "print(open('/proc/self/status').read())")
    assert inside(sandbox, "print(os.statvfs('/proc/sys').f_flag & os.ST_RDONLY)") == "1"


def test_secrets_are_hidden_and_the_project_is_not(sandbox, tmp_path, monkeypatch):
    secrets = [".ssh/id", ".bashrc", ".config/anthropic/key", ".config/project/.env", "named"]
    others = ["notes.txt", ".config/project/model.py", ".config/other/model.py"]
    for name in secrets + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / ".bash_history").symlink_to(os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_IDENTITY_TOKEN_FILE", str(tmp_path / "named"))
    monkeypatch.chdir(tmp_path / ".config/project")
    confined = sandboxed(readable=[tmp_path / ".config/other"])
    read = {
        name: inside(confined, f"print(open('{tmp_path / name}').read())")
        for name in secrets + others
    }
    assert [name for name, text in read.items() if text == "text"] == others


def test_without_bubblewrap_the_note_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (sandboxed().active, sandboxed().env) == (False, {})
    assert "WITHOUT a sandbox, since bubblewrap (bwrap) is not on the PATH" in sandboxed().note
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions.' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert not sandboxed().active
    assert "does not work here (bwrap: No permissions)" in sandboxed().note


def test_no_variable_holds_the_key():
    kept = {"PATH": "/bin", "COMPILER": "none", "TRITON_INTERPRET": "1"}
    secret = {
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_CUSTOM_HEADERS": "x-api-key: other",
        "OPENAI_BASE_URL": "http://127.0.0.1/other",
        "ALIAS": f"Bearer {KEY}",
    }
    assert without_secrets(kept | secret) == kept


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_may_hold_records_and_nothing_else(tmp_path):
    run = Run(b"seen", Failure(check="values", detail="wrong"), kernels=["k"])
    value = [run, {1, 2}, tmp_path, InputError]
    assert distrust.loads(pickle.dumps(value, 5)) == value
    refused = [
        pickle.dumps(MakesFolder(tmp_path / "made")),
        pickle.dumps(Worker),
        b"ctritonize.worker.process\nos\n.",
        b"ctritonize.__main__\nmain\n.",
        b"ctritonize.verify.trial\nRun\n(N}Vwork\nI7\nstb.",  # Run.work = 7
        b"no pickle",
    ]
    for message in refused:
        with pytest.raises(distrust.RefusedError):
            distrust.loads(message)
    assert not (tmp_path / "made").exists()
    assert Run.work == 0


@pytest.mark.slow
def test_a_confined_worker_answers_and_fails_like_any_other(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    started = []
    thread = threading.Thread(target=lambda: started.append(Worker(sandbox.env)))
    thread.start()
    thread.join()  # The worker outlives the thread that started it.
    with started[0] as worker:
        environments = "[open(f'/proc/{p}/environ').read() for p in (1, 2)]"
        assert KEY not in str(worker.call("builtins:eval", environments))
        assert worker.call("numpy:median", [1.0, 2.0]) == 1.5
        assert worker.call("torch:Size", [2, 3]) == (2, 3)
        with pytest.raises(InputError, match="sm_1"):
            worker.call("tritonize.targets:target_named", "sm_1")
        with pytest.raises(WorkerError, match=r"died of signal 11 \(Segmentation"):
            worker.call("signal:raise_signal", signal.SIGSEGV.value)

        reducing = f"lambda self: (__import__('os').mkdir, ('{tmp_path}/made',))"
        with pytest.raises(WorkerError, match=r"refused, since it names 'posix\.mkdir'"):
            worker.call("builtins:eval", f"type('X', (), {{'__reduce__': {reducing}}})()")
        assert not (tmp_path / "made").exists()

        worker.limits = Limits(memory_bytes=50 << 20)  # Less than torch takes; more than bwrap.
        with pytest.raises(WorkerError, match="of memory"):
            worker.call("time:sleep", 30)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(sandbox, tmp_path, ending):
    script = (
        "from tritonize.worker import Worker\n"
        f"with Worker({dict(sandbox.env)}) as worker:\n"
        "    print(worker.call('os:system', 'setsid sleep 60 &'), flush=True)\n"
        "    worker.call('time:sleep', 60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", f"import signal as s; s.signal(2, s.default_int_handler)\n{script}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as caller:
        assert caller.stdout.readline() == b"0\n"
        family = family_of(caller.pid)
        caller.send_signal(ending)
    assert len(family) >= 6
    assert gone(family)
