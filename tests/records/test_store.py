"""The results file, as kills, editors and shells leave it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from report.invented import CPU, around, record, run

from tritonize.errors import InputError
from tritonize.records import store

RECORDS = run(problem="größe", source="x = '\u2028'\n", device_samples=[1.5, 2.5])


@pytest.fixture
def path(tmp_path):
    store.append(tmp_path / "results.jsonl", RECORDS)
    return tmp_path / "results.jsonl"


def read(path):
    warnings = []
    return store.read([path], warnings.append), warnings


def as_bench_prints(text):
    records = [json.loads(line) for line in text.splitlines()]
    return json.dumps({"schema": 1, "records": records}, indent=2)


def test_records_come_back_from_a_file_or_its_folder(path):
    store.append(path, RECORDS[:1])
    assert read(path) == read(path.parent) == ([*RECORDS, RECORDS[0]], [])
    assert [json.loads(line)["schema"] for line in path.read_text().splitlines()] == [1] * 4


@pytest.mark.parametrize(
    "resaved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.encode() + b"\0" * 50,
        lambda text: text.replace('"seed"', '"later":{"a":1},"seed"').encode(),
        lambda text: as_bench_prints(text).encode(),
        lambda text: as_bench_prints(text).replace("\n", "\r\n").encode("utf-16"),
        lambda text: "\n".join(map(as_bench_prints, text.splitlines())).encode(),
        lambda text: f"[{','.join(text.splitlines())}]".encode(),
        lambda text: json.dumps(json.loads(as_bench_prints(text))).encode(),
    ],
)
def test_other_spellings_read_like_a_clean_file(path, resaved):
    path.write_bytes(resaved(path.read_text()))
    assert read(path) == (RECORDS, [])


@pytest.mark.parametrize("whole_lines", [0, 2])
def test_a_cut_anywhere_loses_that_line_only(path, whole_lines):
    lines = path.read_text().splitlines(keepends=True)
    for length in range(1, len(lines[2]) - 1):
        path.write_text("".join(lines[:whole_lines]) + lines[2][:length])
        records, warnings = read(path)
        assert records == RECORDS[:whole_lines]
        assert len(warnings) == 1 and f"line {whole_lines + 1} was cut" in warnings[0]


def test_appending_after_a_cut(path):
    path.write_bytes(path.read_bytes()[:-40])
    store.append(path, RECORDS)
    records, warnings = read(path)
    assert records == RECORDS[:2] + RECORDS
    assert len(warnings) == 1 and "line 3" in warnings[0]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"case":', '"case"?', "line 2 is damaged"),
        ('"baseline"', '"fine"', "line 2 is damaged: checked"),
        ('"schema":1', '"schema":2', "line 2 has schema 2"),
        ('"schema":1,', "", "line 2 is not from a results file"),
    ],
)
def test_damage_is_named_by_file_and_line(path, old, new, message):
    lines = path.read_text().splitlines(keepends=True)
    lines[1] = lines[1].replace(old, new)
    path.write_text("".join(lines))
    with pytest.raises(InputError, match=f"results.jsonl, {message}"):
        read(path)
    with pytest.raises(InputError, match=message):
        store.require_appendable(path)


@pytest.mark.parametrize("time", [float("nan"), float("inf"), 0, -3])
def test_an_impossible_time_becomes_a_gap(path, time):
    store.append(path, [record(device_us=around(time), device_samples=[time], peak_bytes=1)])
    records, [warning] = read(path)
    assert records[-1].device_us is None and "no time" in records[-1].gap
    assert "line 4" in warning


@pytest.mark.parametrize(
    "content",
    [
        b"import torch",
        b'{"loss": 1}\n',
        b'{"schema":1,"verdict":"correct"}\n',
        b'{"schema":2,"run":"x"}\n',
        b'{\n  "schema": 1,\n  "records": []\n}\n',
        b"\x89PNG\r\n\x1a\n\0\0",
        "\n".encode("utf-16"),
    ],
)
def test_another_kind_of_file_is_not_added_to(path, content):
    path.write_bytes(content)
    for attempt in (store.require_appendable, lambda path: store.append(path, RECORDS)):
        with pytest.raises(InputError, match=r"results\.jsonl"):
            attempt(path)
    assert path.read_bytes() == content


def test_places_that_cannot_hold_results(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        store.append(tmp_path / "missing" / "results.jsonl", RECORDS)
    with pytest.raises(InputError, match="is a folder"):
        store.require_appendable(tmp_path)
    store.require_appendable(tmp_path / "new.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_file_over_the_limit_is_refused_unread(path):
    os.truncate(path, store.MAX_BYTES + 1)
    for attempt in (read, store.require_appendable):
        with pytest.raises(InputError, match="limit of 512 MiB"):
            attempt(path)


def appender(path, body):
    script = (
        "import pathlib, sys\n"
        "from report.invented import run\n"
        "from tritonize.records.store import append\n"
        f"path = pathlib.Path(sys.argv[1])\n{body}"
    )
    tests = Path(__file__).parents[1]
    return subprocess.Popen([sys.executable, "-c", script, path], cwd=tests, stderr=subprocess.PIPE)


def test_a_write_that_runs_out_of_room_leaves_nothing_behind(path):
    before = path.read_bytes()
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{len(before) + 99}] * 2)"
    _, errors = appender(path, f"{limit}\nappend(path, run())").communicate()
    assert b"InputError" in errors and b"could not be written" in errors
    assert path.read_bytes() == before


def test_two_processes_keep_their_runs_whole(tmp_path):
    body = "for n in range(20): append(path, run(run=f'{}{{n}}', source='x' * 9000))"
    writers = [appender(tmp_path / "results.jsonl", body.format(name)) for name in "ab"]
    assert [writer.communicate()[1] for writer in writers] == [b"", b""]
    records, warnings = read(tmp_path)
    runs = [one.run for one in records]
    assert not warnings and len(set(runs)) == 40
    assert runs[0::3] == runs[1::3] == runs[2::3]


def test_latest_goes_by_date_and_keeps_devices_and_sizes_apart():
    newest = record(date="2030-01-01T12:00:00Z")
    older = record(date="2030-01-01T13:00:00+02:00")
    apart = [record(size=7), record("eager"), record(machine=CPU)]
    apart.append(record(machine=CPU.model_copy(update={"threads": 1})))
    assert store.latest([newest, older, record(date="?"), *apart]) == [newest, *apart]
    assert store.latest([record(run="a"), record(run="b")])[0].run == "b"
