"""`tritonize doctor`, as a user runs it."""

import contextlib
import gzip
import io
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from report.commands import exit_status
from report.diagnosed import everything

from tritonize.doctor import gathering
from tritonize.doctor.recording.running import must_finish
from tritonize.errors import TritonizeError
from tritonize.records.diagnosis import Diagnosis, Source

PTXAS = """\
ptxas info    : Compiling entry function 'stencil' for 'sm_90'
ptxas info    : Function properties for stencil
    {0} bytes stack frame, {0} bytes spill stores, {0} bytes spill loads
ptxas info    : Used 32 registers, used 0 barriers
"""
SPILLING, CLEAN = PTXAS.format(640), PTXAS.format(0)
SECRET = "hunter2-not-for-output"

_WITHOUT_HEAVY_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "numpy", "scipy", "matplotlib", "jinja2"]))
from tritonize.cli import main
main()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old.log").write_text(SPILLING)
    (tmp_path / "new.log").write_text(CLEAN)
    return tmp_path


@pytest.fixture
def doctor(folder, capsys):
    def run(*args):
        status = exit_status("doctor", *args, cwd=folder)
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


def rules(printed):
    return [finding["rule"] for finding in json.loads(printed)["findings"]]


def trace(launches):
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "dur": 1000}
    events = [
        {**kernel, "ts": 1000 * n, "args": {"device": 0, "stream": 7}} for n in range(launches)
    ]
    return json.dumps({"schemaVersion": 1, "traceEvents": events})


def test_a_small_profile_is_answered_at_once_from_a_pipe_and_without_torch(folder):
    command = [sys.executable, "-c", _WITHOUT_HEAVY_IMPORTS, "doctor", "/dev/stdin"]
    start = os.times()
    done = subprocess.run(command, cwd=folder, input=SPILLING, capture_output=True, text=True)
    end = os.times()
    assert (done.returncode, done.stderr) == (0, "") and "1. spills  stencil" in done.stdout
    # The processor's time, since other tests share the machine.
    assert end.children_user - start.children_user < 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(folder, doctor, encoding):
    clean = doctor("old.log", "--json").out
    (folder / "old.log").write_text(SPILLING, encoding, newline="\r\n")
    assert doctor("old.log", "--json").out == clean and rules(clean) == ["spills"]


def test_a_pipe_is_read_by_its_name(doctor):
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(trace(3).encode()))
    os.close(writing)
    found = json.loads(doctor(f"/dev/fd/{reading}", "--json").out)
    os.close(reading)
    assert found["timelines"][0]["file"] == f"/dev/fd/{reading}"


def test_a_folder_gives_its_profiles_and_names_the_rest(folder, doctor):
    (folder / "earlier.json").write_text(doctor("old.log", "--json").out)
    (folder / "cut.json").write_text(trace(9)[:-90])
    (folder / "script.py").write_text(f'raise SystemExit("""\n{SPILLING}""")')
    os.mkfifo(folder / "pipe")
    found = json.loads(doctor(".", "--json").out)
    assert [source["file"] for source in found["sources"]] == ["new.log", "old.log"]
    assert all(name in " ".join(found["notes"]) for name in ("cut.json", "earlier.json"))


@pytest.mark.parametrize("stored", [False, True])
def test_before_takes_a_profile_or_what_json_printed(folder, doctor, stored):
    if stored:
        printed = "Reading...\n" + doctor("old.log", "--json").out
        (folder / "old.log").write_text(printed, "utf-16", newline="\r\n")
    found = json.loads(doctor("new.log", "--before", "old.log", "-o", "page.html", "--json").out)
    assert [(c["rule"], c["state"]) for c in found["changes"]] == [("spills", "gone")]
    assert (found["schema"], found["output"], found["findings"]) == (1, "page.html", [])
    assert "What changed" in (folder / "page.html").read_text("utf-8")


def test_a_traces_kernels_are_compared_per_launch(folder, doctor):
    (folder / "a.json").write_text(trace(3))
    (folder / "b.json").write_text(trace(9).replace('"dur": 1000', '"dur": 500'))
    assert (
        "better  kernel gemm: 1 ms to 500 us a launch" in doctor("b.json", "--before", "a.json").out
    )


def tarred(text):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        member = tarfile.TarInfo("build.log")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"name,age\nAda,36\n", "no profile that doctor knows"),
        (bytes(range(256)) * 9, "no profile that doctor knows"),
        (b"PK\3\4" + bytes(99), "zip archive"),
        (tarred(SPILLING), "tar archive"),
        (gzip.compress(SPILLING.encode())[:-9], "cut short"),
        (trace(9)[:-90].encode(), "cut short"),
        (gzip.compress(SPILLING.encode()) + gzip.compress(bytes(1 << 20)) * 99, "unpacks to over"),
        (b'{"schema": 2, "other": []}', "has schema 2"),
        (b'{"schema": 1, "verdict": "correct"}', "no output of `doctor --json`"),
        (b'{"schema": 1, "findings": [{"rule": "spi', "cut short"),
        (b'{"schema": 1, "findings": [{"rule": 1}]}', "findings.0.rule"),
        (b'{"schema": 1, "findings": [], "cpu": [{"name": "", "wall_us": 1e999}]}', "damaged"),
        (b'{"schema": 1, "findings": ' + b"[" * 100_000, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message_that_names_it(folder, doctor, data, message):
    (folder / "bad").write_bytes(data)
    done = doctor("old.log", "bad")
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("Error: bad: ") and message in done.err
    assert len(done.err.splitlines()) == 1


@pytest.mark.parametrize(
    "args, message",
    [
        ("", "Name a profile"),
        ("--", "Name a profile"),
        ("missing\x1b[2J.csv", "No such file"),
        ("missing.py", "no such file"),
        ("sh old.log", "put -- before it"),
        ("/dev/zero", "no profile that doctor knows"),
        ("empty", "holds no profile"),
        ("old.log --with ncu", "--with is for a command"),
        ("old.log --tf32", "--tf32 is for a Triton file"),
        ("old.log -o old.log", "is an input"),
        ("new.log --before old.log -o old.log", "is an input"),
        ("-o old.log new.log", "is a profile"),
        ("old.log -o nowhere/page.html", "does not exist"),
        ("--keep old.log -- true", "no folder can be made"),
    ],
)
def test_bad_usage_gets_one_message_and_harms_nothing(folder, doctor, args, message):
    (folder / "empty").mkdir()
    done = doctor(*args.split())
    assert (done.status, done.out) == (2, "") and message in done.err and "\x1b" not in done.err
    assert (folder / "old.log").read_text() == SPILLING


def test_only_a_large_file_shows_its_progress(folder, doctor, monkeypatch):
    (folder / "trace.json").write_text(trace(3).replace("}}, ", "}}," + " " * 2**20))
    assert doctor("trace.json").err == ""
    monkeypatch.setattr(gathering, "LARGE_BYTES", 1 << 20)
    done = doctor("trace.json", "--json")
    lines = done.err.splitlines()
    assert lines[0].startswith("Reading trace.json...") and 2 <= len(lines) <= 8
    assert json.loads(done.out)["timelines"]
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    assert "\u2501" in doctor("trace.json", "--json").err


@pytest.mark.parametrize("keep", [[], ["--keep", "kept", "--finish", "--skip", "2.5"]])
def test_what_follows_the_dashes_is_the_commands_own(folder, doctor, monkeypatch, keep):
    calls = []

    def record(command, tool, where, say, **options):
        calls.append((command, tool, where.absolute()))
        assert must_finish() == bool(keep)
        assert os.environ["TRITONIZE_RECORD_SKIP"] == "2.5" * bool(keep)
        say("Recording")
        return SimpleNamespace(paths=[Path(shutil.copy("old.log", where))], notes=["Noted."])

    monkeypatch.setattr("tritonize.doctor.recording.record.record_command", record)
    monkeypatch.setenv("TRITONIZE_RECORD_FINISH", "")
    monkeypatch.setenv("TRITONIZE_RECORD_SKIP", "")
    command = ["program.py", "-o", "out", "--help", "--", "--json"]
    done = doctor("--with", "ncu", *keep, "--json", "--", *command)
    found, [(given, tool, where)] = json.loads(done.out), calls
    assert (given, tool, where.exists(), done.err) == (command, "ncu", bool(keep), "Recording\n")
    assert found["sources"][0]["file"] == "kept/" * bool(keep) + "old.log"
    assert found["notes"][0] == "Noted." and not (folder / "out").exists()


@pytest.mark.parametrize("uses_gpu", [False, True])
def test_a_recording_without_a_gpu_is_not_told_to_repeat_itself(doctor, monkeypatch, uses_gpu):
    def record(command, tool, folder, say):
        op = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 5000, "tid": 1}
        text = trace(3) if uses_gpu else json.dumps({"traceEvents": [op]})
        (folder / "trace.json").write_text(text)
        return SimpleNamespace(paths=[folder / "trace.json"], notes=[])

    monkeypatch.setattr("tritonize.doctor.recording.record.record_command", record)
    found = json.loads(doctor("--json", "--", "python", "train.py").out)
    commands = [gap["command"] for gap in found["not_measured"]]
    without_gpu = [
        "tritonize doctor --with perf -- COMMAND",
        "tritonize doctor --with torch -- COMMAND  # where it uses a GPU",
    ]
    assert not set(commands) & set(without_gpu) if uses_gpu else commands == without_gpu


def test_a_recording_that_fails_is_unreadable_input(doctor, monkeypatch):
    def record(*args, **options):
        raise TritonizeError("The command exited with status 3.")

    monkeypatch.setattr("tritonize.doctor.recording.record.record_command", record)
    done = doctor("--", "program")
    assert (done.status, done.err) == (2, "Error: The command exited with status 3.\n")


def test_a_triton_file_takes_the_problems_options_and_profiles_beside_it(
    folder, doctor, monkeypatch
):
    def examine(spec, target, counters, progress):
        facts = spec.name, spec.inputs, spec.settings.autocast, target.name, counters
        assert facts == ("launch", ("f32[8]",), "bfloat16", "sm_89", False)
        return Diagnosis(sources=[Source(file=spec.path.name, format="Triton")])

    monkeypatch.setattr("tritonize.doctor.source.driver.diagnose_source", examine)
    (folder / "k.py").touch()
    args = "k.py:launch old.log --input f32[8] --autocast bf16 --target rtx4090 --no-counters"
    found = json.loads(doctor(*args.split(), "--json").out)
    assert [source["file"] for source in found["sources"]] == ["old.log", "k.py"]


def test_the_environment_in_an_nsys_export_reaches_no_output(folder, doctor):
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as export:
        export.executescript(f"""
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'TOKEN={SECRET}');
            CREATE TABLE META_DATA_EXPORT (name TEXT, value TEXT);
            INSERT INTO META_DATA_EXPORT VALUES ('EXPORT_PARAM_INPUT_FILE', '/home/{SECRET}');
            CREATE TABLE META_DATA_CAPTURE (name TEXT, value TEXT);
            INSERT INTO META_DATA_CAPTURE VALUES ('PROCESS_0:ENVIRONMENT_VARIABLE', 'A={SECRET}');
            CREATE TABLE TARGET_INFO_SYSTEM_ENV (name TEXT, value TEXT);
            INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('DeviceEnvironment', 'TOKEN={SECRET}');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId,
                globalPid, demangledName, shortName);
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (0, 9000000, 0, 7, 1, 1, 1, 1);
        """)
    runs = [doctor("run.sqlite", "--all", "-o", "page.html"), doctor("run.sqlite", "--json")]
    for text in [*(run.out + run.err for run in runs), (folder / "page.html").read_text("utf-8")]:
        assert "gemm" in text and SECRET not in text


def test_no_stored_diagnosis_breaks_a_view(folder, doctor):
    chance, statuses = random.Random(0), set()
    whole = everything().model_copy(update={"kernels": everything().kernels[1:]})

    def damaged(value):
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        if isinstance(value, list):
            return [damaged(item) for item in value if chance.random() < 0.9]
        if value is None or isinstance(value, bool) or chance.random() < 0.7:
            return value
        odd = {
            int: [0, -1, 10**30],
            float: [0, -5, 1e-300, 1e300],
            str: [value, "", "\n", "\ud800"],
        }
        return value if value in ("load", "kernel") else chance.choice(odd[type(value)])

    for _ in range(4):
        for name in "ab":
            fields = damaged(whole.model_dump(exclude={"changes"}))
            (folder / name).write_text(json.dumps({"schema": 1, **fields}))
        for flag in ("--all", "--json"):
            statuses.add(doctor("a", "--before", "b", "-o", "page.html", flag).status)
    assert 0 in statuses and statuses <= {0, 2}
