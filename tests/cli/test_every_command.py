"""What holds for all commands: help, closed pipes, full disks and Ctrl-C."""

import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import typer
from report.commands import exit_status
from report.invented import run

from tritonize.cli import app
from tritonize.cli.scratch import require_room
from tritonize.measure.options import BenchOptions
from tritonize.records.store import append
from tritonize.worker.limits import family_of, parents_now

COMMANDS = typer.main.get_command(app).commands
TRITONIZE = [sys.executable, "-m", "tritonize"]
EVERY_HELP = f"""
import sys
from tritonize.cli import app
for command in [[], *([name] for name in {list(COMMANDS)})]:
    app([*command, "--help"], standalone_mode=False)
sys.exit(" ".join(sys.modules.keys() & {{"torch", "triton", "numpy", "tritonize.records"}}) or None)
"""


@pytest.fixture
def folder(tmp_path):
    append(tmp_path / "old", run())
    append(tmp_path / "new", run(triton=200))
    (tmp_path / "f.py").write_text("def f(x):\n    return x + 1\n")
    return tmp_path


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def tritonize(line, folder, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*TRITONIZE, *line.split()], cwd=folder, text=True, **options)


def full(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def option(command, flag):
    return next((each for each in COMMANDS[command].params if flag in each.opts), None)


def test_no_help_imports_anything_slow_or_is_cut_short():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    listing = " ".join(done.stdout.split("Usage:")[1].split())
    assert all(command.help.partition("\n")[0] in listing for command in COMMANDS.values())


def test_the_commands_own_process_leaves_torch_to_its_workers():
    drivers = "search.optimize verify.checker measure.bench port.driver suite.run search.retune"
    code = "".join(f"import tritonize.{name}; " for name in drivers.split())
    code += "import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_flag_is_spelled_alike_in_every_command():
    spellings = {}
    for command in COMMANDS.values():
        for each in command.params:
            spellings.setdefault(max(each.opts, key=len), set()).add(frozenset(each.opts))
    assert [flag for flag, ways in spellings.items() if len(ways) > 1] == []
    assert option("bench", "--seconds").default == BenchOptions.seconds
    for command in ("check", "bench", "suite"):
        assert option(command, "--timeout").default == BenchOptions.timeout


@pytest.mark.parametrize(
    ("line", "status"), [("compare old old", 0), ("compare old new --json", 1), ("--help", 0)]
)
def test_a_closed_pipe_does_not_change_the_answer(folder, closed_pipe, line, status):
    done = tritonize(line, folder, stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (status, "")


def test_work_goes_on_when_nobody_reads_its_progress(folder, closed_pipe):
    with (folder / "old").open("a") as file:
        file.write('{"schema":1,"run":')  # which earns a warning
    done = tritonize("report old --csv table.csv", folder, stderr=closed_pipe)
    assert done.returncode == 0 and "Wrote table.csv." in done.stdout


@pytest.mark.parametrize("line", ["compare old old", "compare old new --json"])
def test_results_that_cannot_be_printed_are_no_answer(folder, line):
    with open("/dev/full", "w") as device:
        done = tritonize(line, folder, stdout=device)
    message = "Error: The standard output could not be written: No space left on device.\n"
    assert (done.returncode, done.stderr) == (2, message)


@pytest.mark.parametrize(
    ("line", "some_room"),
    [
        ("optimize f.py", False),
        ("check f.py f.py", True),
        ("bench f.py", True),
        ("port f.py", True),
        ("suite -o out --only s000_small", True),
        ("doctor -- true", False),
        ("tune f.py", False),
        ("env", False),
    ],
)
def test_a_full_disk_is_named_before_any_work(folder, capsys, monkeypatch, line, some_room):
    monkeypatch.setattr(tempfile, "TemporaryFile" if some_room else "gettempdir", full)
    before = set(folder.iterdir())
    assert exit_status(*line.split(), cwd=folder) == 2
    printed = capsys.readouterr()
    assert printed.err.startswith("Error: ") and "set TMPDIR" in printed.err and not printed.out
    assert set(folder.iterdir()) == before


def test_a_real_limit_on_files_is_no_misfit(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))

    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = tritonize("port f.py --input f32[8]", folder, preexec_fn=limit, env=env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "File too large" in done.stderr


def test_a_disk_that_fills_meanwhile_gives_one_message(folder, capsys, monkeypatch):
    def survey():
        raise OSError(errno.EDQUOT, "Disk quota exceeded", "/scratch/trial.c")

    monkeypatch.setattr("tritonize.environment.survey.survey", survey)
    assert exit_status("env", cwd=folder) == 2
    message = "Error: /scratch/trial.c could not be written: Disk quota exceeded.\n"
    assert capsys.readouterr().err.endswith(message)


@pytest.mark.parametrize(("fills", "status"), [(True, 2), (False, 1)])
def test_a_failure_on_a_disk_that_has_filled_is_no_answer(
    folder, capsys, monkeypatch, fills, status
):
    def survey():
        if fills:
            monkeypatch.setattr(tempfile, "TemporaryFile", full)
        raise typer.Exit(1)

    monkeypatch.setattr("tritonize.environment.survey.survey", survey)
    assert exit_status("env", cwd=folder) == status
    assert ("can no longer be written: No space left" in capsys.readouterr().err) == fills


@pytest.mark.parametrize("writable", [True, False])
def test_tritons_cache_moves_only_if_it_must(folder, capsys, monkeypatch, writable):
    asked = str(folder / ("new folder" if writable else "f.py") / "cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", asked)
    require_room()
    used = os.environ["TRITON_CACHE_DIR"]
    assert (used == asked, os.listdir(used)) == (writable, [])
    assert (asked in capsys.readouterr().err) != writable


def test_ctrl_c_leaves_no_process_and_no_file(folder):
    (passing := folder / "passing").mkdir()
    process = subprocess.Popen(
        [*TRITONIZE, "optimize", "f.py", "--input", "f32[8]"],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(passing)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stderr.readline() == "Compiling...\n"
    time.sleep(0.5)
    family = family_of(process.pid, parents_now())
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130 and len(family) > 1
    assert not [pid for pid in family if Path(f"/proc/{pid}").exists()]
    assert not [*passing.glob("tritonize*"), *folder.glob("f_triton*"), *folder.glob(".*")]
