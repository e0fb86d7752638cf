"""`tritonize report`, as a user runs it."""

import json
import os

import pytest
from report.commands import exit_status, without_torch
from report.invented import run

from tritonize.records.store import append


@pytest.fixture
def folder(tmp_path):
    append(tmp_path / "results.jsonl", run())
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_from_results_to_a_page_and_a_table_without_torch(folder):
    with (folder / "results.jsonl").open("a") as file:
        file.write('{"schema":1,"run":"cu')
    done = without_torch("report", ".", "-o", "page.html", "--csv", "t.csv", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "line 4 was cut" in done.stderr
    result = json.loads(done.stdout)
    assert (result["schema"], result["measurements"], result["output"]) == (1, 3, "page.html")
    assert result["standings"][0]["against"][0]["geomean"] == pytest.approx(2)
    assert "softmax on Imaginary GPU" in (folder / "page.html").read_text(encoding="utf-8")
    assert len((folder / "t.csv").read_text().splitlines()) == 4


def test_a_suites_problem_counts_once_after_its_inputs_were_edited(tmp_path, capsys):
    failed = run(size=64, task="softmax@1", candidate={"checked": "wrong"})
    append(tmp_path / "results.jsonl", failed + run(task="softmax@2", run="second"))
    append(tmp_path / "other.jsonl", run(size=8, task="softmax@3", run="third"))
    assert exit_status("report", ".", "other.jsonl", "--csv", "t.csv", cwd=tmp_path) == 0
    assert "2 of 2 problems correct" in capsys.readouterr().out
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 10


def test_help_needs_no_torch(tmp_path):
    done = without_torch("--help", cwd=tmp_path)
    assert done.returncode == 0 and "compare" in done.stdout


@pytest.mark.parametrize(
    "args, message",
    [
        (". -o results.jsonl", "is an input"),
        (". -o page.html --csv link", "is an input"),
        (". -o other.txt", "is a results file"),
        (". --csv printed.json", "is a results file"),
        (". -o model.py", "is a Python file"),
        (". -o both --csv ./both", "both name"),
        (". -o missing/page.html", "does not exist"),
        (". -o .", "is a folder"),
        ("missing.jsonl -o page.html", "missing.jsonl: No such file"),
        ("empty -o page.html", "no record in empty"),
        ("model.py -o page.html", "not a results file"),
        ("printed.json -o page.html", "has schema 2"),
    ],
)
def test_a_refusal_changes_no_file(folder, capsys, args, message):
    append(folder / "other.txt", run())
    (folder / "link").symlink_to("results.jsonl")
    (folder / "printed.json").write_text('{\n  "schema": 2\n}', encoding="utf-16")
    (folder / "model.py").write_text("import torch\n")
    (folder / "empty").touch()
    before = contents(folder)
    assert exit_status("report", *args.split(), cwd=folder) == 2
    assert message in capsys.readouterr().err
    assert contents(folder) == before


def test_a_failed_write_keeps_the_old_file(folder, capsys, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (folder / "t.csv").write_text("old")
    before = contents(folder)
    monkeypatch.setattr(os, "fsync", full)
    assert exit_status("report", ".", "--csv", "t.csv", cwd=folder) == 2
    assert "No space left" in capsys.readouterr().err
    assert contents(folder) == before
