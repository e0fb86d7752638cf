"""`tritonize compare`, as a user runs it."""

import json

import pytest
from report.commands import exit_status, without_torch
from report.invented import CPU, around, record, run

from tritonize.records.store import append


@pytest.fixture
def folder(tmp_path):
    append(tmp_path / "old", [*run(), record("[bold]gone")])
    append(tmp_path / "new", run(triton=110))
    append(tmp_path / "broken", run(triton=None))
    append(tmp_path / "cpu", run(machine=CPU))
    append(tmp_path / "unrelated", run(problem="gelu"))
    return tmp_path


@pytest.mark.parametrize(
    "old, new, says",
    [
        (
            {"time": 4, "wall_us": around(20, 0.5)},
            {"time": 4, "wall_us": around(34, 0.5)},
            "same (wall) noisy: the 95% intervals overlap (10.0 to 30.0 us, and 17.0 to 51.0 us)",
        ),
        ({"spread": 0.09}, {"time": 110, "spread": 0.001}, "same noisy: the 95% intervals are too"),
        ({"time": 3.0}, {"time": 3.6}, "same 1 us or less"),
        ({"spread": 0.1}, {"time": 104}, "same A change counts"),
    ],
)
def test_a_large_change_that_does_not_count_says_why(tmp_path, capsys, old, new, says):
    append(tmp_path / "old", [record(**old)])
    append(tmp_path / "new", [record(**new)])
    assert exit_status("compare", "old", "new", cwd=tmp_path) == 0
    assert says in " ".join(capsys.readouterr().out.split())
    assert exit_status("compare", "old", "new", "--json", cwd=tmp_path) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["detail"] == ""


def test_a_regression_as_json_without_torch(folder):
    done = without_torch("compare", "old", "new", "--json", cwd=folder)
    assert (done.returncode, done.stderr) == (1, "")
    result = json.loads(done.stdout)
    worst = result["rows"][0]
    assert (result["schema"], result["regressions"]) == (1, 1)
    assert (worst["contender"], worst["status"], worst["ratio"]) == ("triton", "slower", 1.1)


@pytest.mark.parametrize(
    "args, status, message",
    [
        ("old old", 0, "No regression"),
        ("new old", 0, "1 faster"),
        ("old new", 1, "+10.0%"),
        ("old new --threshold 15", 0, "Only in OLD:\n- [bold]gone on softmax"),
        ("old new --threshold 0.5%", 1, "beyond 0.5%"),
        ("old broken", 1, "now not timed: it ran out of memory."),
        ("broken broken", 0, "Still not timed: it ran out of memory."),
        ("old cpu", 2, "--across-devices"),
        ("old cpu --across-devices", 0, "The device was Imaginary GPU"),
        ("old unrelated", 2, "in common"),
        ("old missing", 2, "No such file"),
        ("old new --threshold 0.05", 2, "could mean 5% or 0.05%"),
        ("old new --threshold nan", 2, "not a percentage"),
    ],
)
def test_exit_status_and_message(folder, capsys, args, status, message):
    assert exit_status("compare", *args.split(), cwd=folder) == status
    printed = capsys.readouterr()
    assert message in (printed.err if status == 2 else printed.out)
