"""Problem files are written beside the user's work, and never over it."""

import shlex
from pathlib import Path

from report.diagnosed import finding

from tritonize.doctor.problem_files import with_problem_files
from tritonize.records.diagnosis import Diagnosis
from tritonize.records.stamp import provenance


def chains(count=1):
    return Diagnosis(findings=[finding("unfused", problem=f"x = {n}\n") for n in range(count)])


def written(folder):
    return Path(with_problem_files(chains(), folder).findings[0].problem_file)


def test_the_advice_ends_in_a_command_that_a_shell_takes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (advised,) = with_problem_files(chains(), Path("-it's $HOME")).findings
    *command, name = shlex.split(advised.advice.splitlines()[-1])
    assert command == ["tritonize", "optimize"] and name == advised.problem_file
    assert name.startswith("./-") and Path(name).read_text().startswith("x = 0\n")
    assert provenance(Path(name)) == "ours"


def test_a_second_run_finds_its_file_and_spares_every_other(tmp_path):
    first = written(tmp_path)
    assert written(tmp_path) == first
    edited = first.read_text().replace("x = 0", "x = 1")
    first.write_text(edited)
    second = written(tmp_path)
    second.write_text("mine")
    third = written(tmp_path)
    third.unlink()
    third.symlink_to(tmp_path / "elsewhere")
    assert len({first, second, third, written(tmp_path)}) == 4
    assert (first.read_text(), second.read_text()) == (edited, "mine")
    assert not (tmp_path / "elsewhere").exists()


def test_only_the_best_few_are_written_unless_all_are_asked_for(tmp_path):
    assert "--all" in with_problem_files(chains(5), tmp_path).notes[0]
    assert len(list(tmp_path.iterdir())) == 3
    assert not with_problem_files(chains(5), tmp_path, every=True).notes
    assert len(list(tmp_path.iterdir())) == 5


def test_a_failure_to_write_is_a_note(tmp_path):
    (tmp_path / "file").touch()
    found = with_problem_files(chains(), tmp_path / "file" / "inside")
    assert found.findings == chains().findings and "--problems DIR" in found.notes[0]
